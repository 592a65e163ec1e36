"""From a loaded model to tokens and text: KV pages, the scheduler, sampling and the Engine."""
