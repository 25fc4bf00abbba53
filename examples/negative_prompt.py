"""Use a negative prompt to steer generation away from another prompt's continuation."""

import acfg

model = acfg.load("answerdotai/ModernBERT-base")
prompt = "A glowing review of the hotel: The room was"
for guidance in (None, acfg.NegativePrompt("An angry review of the hotel: The room was", scale=1.5, plausibility=0.05)):
    (result,) = acfg.generate(model, prompt, guidance, length=8)
    print(f"{guidance}:\n  {prompt}{result.text}")
