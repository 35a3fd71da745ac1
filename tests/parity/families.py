"""Small random models of each family, with every option that the family has, as transformers saves them."""

import torch
import transformers as hf

SIZES = {
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "max_position_embeddings": 64,
    "vocab_size": 704,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
SLIDING, FULL = "sliding_attention", "full_attention"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 300.0, "factor": 4.0}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}

# Each has its config's class, its options, and its kind of tokenizer.
FAMILIES = {
    "llama2": (hf.LlamaConfig, {"num_key_value_heads": 4}, "llama2"),
    "llama2 with attention biases": (hf.LlamaConfig, {"attention_bias": True}, "llama2"),
    "llama2 with mlp biases": (hf.LlamaConfig, {"mlp_bias": True, "rope_parameters": LINEAR_ROPE}, "llama2"),
    "llama3": (
        hf.LlamaConfig,
        {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 32},
        "llama3",
    ),
    "mistral": (hf.MistralConfig, {"sliding_window": None, "head_dim": 8}, "mistral"),
    "mistral with a window": (hf.MistralConfig, {"sliding_window": 7}, "mistral"),
    "qwen2": (hf.Qwen2Config, {"tie_word_embeddings": True}, "qwen"),
    "qwen2 with a window": (hf.Qwen2Config, QWEN_WINDOW, "qwen"),
    "qwen3": (hf.Qwen3Config, {"head_dim": 32, "rope_theta": 1e6}, "qwen"),
    "qwen3 with biases and a window": (
        hf.Qwen3Config,
        {"head_dim": 24, "attention_bias": True, "tie_word_embeddings": True, **QWEN_WINDOW},
        "qwen",
    ),
    "gemma3": (
        hf.Gemma3TextConfig,
        {"num_hidden_layers": 6, "head_dim": 256, "query_pre_attn_scalar": 100, "sliding_window": 7},
        "gemma",
    ),
    "gemma3 with every option": (
        hf.Gemma3TextConfig,
        {
            "head_dim": 16,
            "query_pre_attn_scalar": 16,
            "sliding_window": 5,
            "layer_types": [SLIDING, FULL, SLIDING],
            "rope_parameters": {FULL: LINEAR_ROPE, SLIDING: {"rope_type": "default", "rope_theta": 50.0}},
            "attention_bias": True,
            "tie_word_embeddings": False,
            "final_logit_softcapping": 3.0,
            "attn_logit_softcapping": 2.0,
        },
        "gemma",
    ),
}


def save_random(family, folder, **changes):
    """Norms and biases are moved off their constant starting values too."""
    kind, options, _ = FAMILIES[family]
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(kind(**SIZES | options | changes))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()
