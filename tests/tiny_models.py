"""Tiny random transformers models, causal and not."""

import torch
import transformers

WINDOW = {"sliding_window": 5}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CAUSAL = {"llama": {}, "gpt2": {}, "opt": {}, "mistral": WINDOW, "mixtral": EXPERTS}
CAUSAL["gemma3_text"] = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
ENCODERS = {"bert": {}, "distilbert": {}, "modernbert": {"local_attention": 6}}


def tiny(kind, attention=None, seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 4, "head_dim": 8, "intermediate_size": 32, "ffn_dim": 32}
    special = {f"{role}_token_id": 0 for role in ("bos", "eos", "pad", "cls", "sep")}
    options = sizes | special | {"initializer_range": 0.2} | (CAUSAL | ENCODERS).get(kind, {}) | options
    auto = transformers.AutoModelForMaskedLM if kind in ENCODERS else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(kind, **options)
    return auto.from_config(config, attn_implementation=attention).eval()
