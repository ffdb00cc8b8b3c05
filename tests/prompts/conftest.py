from tests.prompts.tiny_lm import model, model_folder, tokenizer, unsplit  # noqa: F401
