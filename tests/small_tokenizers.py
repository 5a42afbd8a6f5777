"""Real tokenizers that need no download."""

from pydoc_data.topics import topics

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

ENGLISH = "\n".join(topics[key] for key in sorted(topics))


def train_tokenizers(folder):
    byte_level = Tokenizer(models.BPE())
    byte_level.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    byte_level.decoder = decoders.ByteLevel()
    wordpiece = Tokenizer(models.WordPiece())
    wordpiece.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    wordpiece.decoder = decoders.WordPiece()
    prefixing = Tokenizer(models.BPE(unk_token="<unk>"))  # Like Llama 2's, it marks the start of a text.
    prefixing.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    options = {"vocab_size": 600, "show_progress": False}
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    plans = {
        "byte_level": (
            byte_level,
            trainers.BpeTrainer(special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, **options),
        ),
        "wordpiece": (
            wordpiece,
            trainers.WordPieceTrainer(special_tokens=["[PAD]", "[UNK]", "[SEP]", "[MASK]"], **options),
        ),
        "prefixing": (prefixing, trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], **options)),
    }
    for name, (tokenizer, trainer) in plans.items():
        tokenizer.train_from_iterator(ENGLISH[:100_000].splitlines(), trainer)
        tokenizer.enable_truncation(16)  # As many are saved. It must have no effect.
        tokenizer.save(str(folder / f"{name}.json"))
    return {name: folder / f"{name}.json" for name in plans}


def load(path):
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.no_truncation()
    return tokenizer


CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_chat_model(tokenizer_file, folder):
    """Padding equals the end of a turn, a BOS is added by default, and the model has dropout."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    backend = load(tokenizer_file)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.post_processor = processors.Sequence(
        [
            processors.ByteLevel(trim_offsets=True),
            processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]),
        ]
    )
    roles = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHATML, **roles)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "n_embd": 16, "n_layer": 1, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return folder


def changed(path, folder, *, added=(), special=(), wrapping=None):
    """Save a tokenizer again with more tokens, or with a template such as `[CLS] $A [SEP]`."""
    backend = load(path)
    backend.add_tokens(list(added))
    backend.add_special_tokens(list(special))
    if wrapping:
        ids = [(name, backend.token_to_id(name)) for name in wrapping.split() if name != "$A"]
        backend.post_processor = processors.TemplateProcessing(wrapping, special_tokens=ids)
    backend.save(str(folder / "changed.json"))
    return folder / "changed.json"
