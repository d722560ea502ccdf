"""transformers' models at tiny sizes, and ways to run them that need neither a GPU nor the Hub."""

import contextlib
from unittest import mock

import torch
import transformers
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import oracle

EXPERTS, LAYERS, HIDDEN, HEADS, HEAD_SIZE, WIDTH, VOCABULARY = 3, 2, 128, 2, 64, 256, 96

# Each size, and the names that families have for it. Every token chooses every expert, so that no
# rounding can change the routing.
_NAMES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size "
                 "encoder_hash_byte_group_vocab"),
    (HIDDEN, "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim "
             "embedding_dim attention_hidden_size lru_width input_embedding_size d_embed "
             "output_embedding_size moe_latent_size hidden_size_global adapter_in_dim "
             "adapter_input_size adapter_out_dim out_hidden_size"),
    (WIDTH, "intermediate_size ffn_dim d_ff n_inner dff decoder_ffn_dim encoder_ffn_dim d_inner "
            "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size "
            "shared_intermediate_size moe_shared_expert_intermediate_size intermediate_size_mlp "
            "expert_ffn_hidden_size dense_intermediate_size dim_ff mlp_intermediate_size "
            "shared_experts_intermediate_size"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
             "num_decoder_layers num_encoder_layers num_blocks depth"),
    (HEADS, "num_attention_heads n_head n_heads num_heads decoder_attention_heads "
            "encoder_attention_heads num_key_value_heads num_kv_heads linear_num_key_heads "
            "linear_num_value_heads linear_num_heads index_n_heads swa_num_attention_heads "
            "swa_num_key_value_heads num_decoder_attention_heads num_encoder_attention_heads"),
    (HEAD_SIZE, "head_dim d_kv d_head v_head_dim kv_channels q_lora_rank kv_lora_rank "
                "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim "
                "global_head_dim swa_head_dim dim_head hidden_size_per_layer_input "
                "qk_rope_head_dim qk_nope_head_dim rotary_dim attention_head_dim mamba_d_head "
                "mamba_head_dim mamba_headdim"),
    (2 * HEAD_SIZE, "qk_head_dim"),
    (4, "mamba_n_heads mamba_num_heads n_mamba_heads"),
    (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok "
              "moe_k moe_topk top_k_experts num_experts_per_token moe_top_k"),
    (1, "n_group topk_group n_shared_experts num_expert_group first_k_dense_replace "
        "num_dense_layers pad_token_id bos_token_id eos_token_id decoder_start_token_id n_groups "
        "mamba_n_groups"),
    (0, "num_kv_shared_layers num_nextn_predict_layers"),
    (16, "state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size"),
]  # fmt: skip
_SIZES = {name: size for size, names in _NAMES for name in names.split()}

_OFTEN_UNSET = (
    "head_dim", "num_key_value_heads", "n_routed_experts", "n_shared_experts", "num_experts_per_tok"
)  # fmt: skip

# What the rules above do not get right.
_INDEXER = {
    "indexer_n_heads": 1, "indexer_kv_heads": 1, "indexer_head_dim": HEAD_SIZE,
    "indexer_budget": 16, "indexer_compress_ratio": 2,
}  # fmt: skip
_GEMMA_EXPERTS = {
    "enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": EXPERTS,
    "moe_intermediate_size": WIDTH,
}  # fmt: skip
_SHARED_ATTENTION = {
    "num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    "attention_hidden_size": 2 * HIDDEN, "attention_head_dim": HIDDEN,
}  # fmt: skip
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_OWN = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [8, 8, 16]}}
    },
    "codegen": {"n_head": 4, "rotary_dim": 16},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 0, "n_recurrent_layers": 2, "n_output_layers": 0},
    "falcon_h1": {"mamba_d_ssm": 2 * HIDDEN},
    "flint": {"mlp_only_layers": [0]},
    "gemma4": {"text_config": _GEMMA_EXPERTS},
    "gemma4_text": _GEMMA_EXPERTS,
    "hunyuan_v1_moe": {"num_experts": EXPERTS, "moe_topk": EXPERTS},
    "kolibri1_1": {"index_layers": [1], "mlp_only_layers": [0], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds_dim": [64, 64], "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_ATTENTION,
    "zamba2": _SHARED_ATTENTION | {"hybrid_layer_ids": [1, 2], "kv_channels": HIDDEN},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(settings):
    depth = next(
        (settings[name] for name in ("num_hidden_layers", "num_layers") if name in settings), 0
    )
    small = {}
    for name, value in settings.items():
        if name in ("per_layer_config", "_name_or_path", "output_attentions"):
            continue
        if isinstance(value, dict) and name.endswith("config"):
            value = _shrunk(value)
        elif name in _SIZES and (type(value) is int or (value is None and name in _OFTEN_UNSET)):
            value = _SIZES[name]
        elif isinstance(value, (list, tuple)) and len(value) == depth > LAYERS:
            # One layer of each kind, where there are two.
            other = next((kind for kind in value if kind != value[0]), value[0])
            value = [_SIZES[name]] * LAYERS if name in _SIZES else [value[0], other]
        small[name] = value
    return small


def _merged(settings, changes):
    nested = {k: _merged(settings[k], v) for k, v in changes.items() if k.endswith("config") and v}
    return settings | changes | nested


def tiny_config(family, **changes):
    cls = transformers.CONFIG_MAPPING[family]
    settings = _shrunk(cls().to_dict())
    if "is_decoder" in settings:
        settings["is_decoder"] = True
    return cls.from_dict(_merged(_merged(settings, _OWN.get(family, {})), changes))


def tiny_model(family, dtype=torch.float32, auto=transformers.AutoModelForCausalLM, **changes):
    """Its weights are large enough for every layer to show in the logits."""
    # As a loaded model is, since a GPU gives the rotary frequencies other last bits.
    device = torch.get_default_device()
    with torch.device("cpu" if device.type == "cuda" else device):
        model = auto.from_config(
            tiny_config(family, **changes), dtype=dtype, attn_implementation="eager"
        )
    model.set_experts_implementation("eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_matrix = parameter.ndim > 1 and min(parameter.shape[-2:]) > 16
            if is_matrix or (parameter.ndim == 2 and not (parameter.is_meta or parameter.any())):
                parameter.normal_(0, 0.7 * max(parameter.shape[-2:]) ** -0.5)
            elif name.endswith("proj_bias"):
                parameter.normal_(0, 0.3)
            elif name.endswith("q_norm.weight"):  # or attention without a scale is chaotic
                parameter.mul_(0.25)
    return model.to(device).eval()


def text():
    return torch.arange(2, 18)[None]


@torch.no_grad()
def logits(model):
    return model(input_ids=text(), use_cache=False).logits.float()


def _fp8_linear(x, weight, scales, block_size=None, bias=None, *_, **__):
    return torch.nn.functional.linear(x, oracle.values((weight, scales)).to(x.dtype), bias)


@contextlib.contextmanager
def transformers_as_on_a_gpu():
    """transformers keeps its FP8 layers, but multiplies in plain torch and not in Hub kernels."""
    with (
        mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment", return_value=None),
        mock.patch.object(finegrained_fp8, "fp8_linear", _fp8_linear),
    ):
        yield


@contextlib.contextmanager
def transformers_as_on_a_cpu():
    """transformers dequantizes what it loads."""

    def dequantize(quantizer, *_, **__):
        quantizer.quantization_config.dequantize = True

    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment", dequantize):
        yield


def load_without_octile(folder, auto=transformers.AutoModelForCausalLM, **options):
    device = torch.get_default_device()
    with torch.device("cpu"):
        model = auto.from_pretrained(
            folder, use_kernels=False, attn_implementation="eager", **options
        )
    model.set_experts_implementation("eager")
    return model.to(device)
