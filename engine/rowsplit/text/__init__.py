"""Text on both sides of the model: tokenizers, chat templates, reply parsing and grammars. No device."""
