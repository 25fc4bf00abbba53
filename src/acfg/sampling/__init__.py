"""Generation: from prompts to answers. Start at scheduler.py, which runs the denoising loops in samplers/."""
