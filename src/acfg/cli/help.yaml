# The layout of `--help`.

# The headings of the flags. The sampler's settings, and the flags of guidance, loading and batches, follow.
groups:
  Input and output: [input, out, json, logprobs, trace, infill, chat, system, n]
  Tasks: [data_dir, include_path, shots, samples, seeds, preset, instruction, metric, judge, allow_unsafe_code]
  Measuring: [limit, rounds]
  Tuning: [tune, tune_first, tune_only, tune_random, tune_sampler]
  Server: [name, max_tokens, max_prompt_tokens, max_body_bytes, max_queue, drain_seconds, log_requests, parse_special_tokens]

# What stands for a flag's value, unless it is a shared flag for a number or a path. The others get NAME.
placeholders:
  JSON: [chat_template_kwargs]
  START,END: [interval]
  X: [tune, tolerance]
  TEXT: [system, stop, suffix, negative_prompt, api_key]
  N: [n, limit, samples, rounds, port, drain_seconds]
  PATH: [input, out, trace, data_dir]
  NAME=VALUE: [option, instruction, sampler_option]

# For each command: the flags that come first, and the examples at the end.
generate:
  main: [model, guidance, scale, rho, length, speed, input, out]
  examples: |
    acfg generate "The history of the city begins"
    acfg generate "Explain tides." --model GSAI-ML/LLaDA-8B-Instruct --scale 1 --speed careful
    acfg generate --input prompts.csv --out answers.jsonl --guidance none

chat:
  main: [model, guidance, scale, length, speed, system]
  examples: |
    acfg chat --model GSAI-ML/LLaDA-8B-Instruct --speed careful --system "Answer briefly."

score:
  main: [model, guidance, scale, rho, samples, json]
  examples: |
    acfg score "The capital of France is" " Paris" " Lyon"

eval:
  main: [model, tasks, guidance, scale, rho, limit, out, config, dry_run]
  examples: |
    acfg eval --tasks piqa --guidance none,static,adaptive --limit 200 --out runs/piqa
    acfg eval --tasks mine.csv --guidance none,adaptive --scale 0.5,1,2 --rho 0.3,0.7 --dry-run
    acfg eval --config study.yaml --out runs/study

report:
  examples: |
    acfg report runs/piqa
    acfg report runs/base runs/tuned --format latex

grade:
  examples: |
    acfg grade runs/piqa

config:
  examples: |
    acfg config runs/piqa > again.yaml

check:
  main: [model, dtype, compile, quantize, json]
  examples: |
    acfg check --model GSAI-ML/LLaDA-8B-Instruct
    acfg check --model GSAI-ML/LLaDA-8B-Instruct --compile --quantize w8a8 --json

speed:
  main: [model, input, guidance, tolerance]
  examples: |
    acfg speed --model GSAI-ML/LLaDA-8B-Instruct --input prompts.csv

serve:
  main: [model, guidance, scale, length, speed, host, port, api_key, ignore_tools]
  examples: |
    acfg serve --model GSAI-ML/LLaDA-8B-Instruct --speed careful --max-tokens 512 --ignore-tools
