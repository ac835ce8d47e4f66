"""A training step of Llama at 8B on 8,192 tokens. The benchmark edits a copy of this file."""

import pytest
import torch
import torch.nn.functional as F
import transformers

CONFIG = transformers.LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=8192,
    use_cache=False,
)


def attention(module, q, k, v, mask, **_):
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2), None


transformers.AttentionInterface.register("ours", attention)


@pytest.mark.perf(budget_total_bytes=80e9)
def test_training_step(opprof):
    with opprof.fake_tensors():
        model = transformers.AutoModelForCausalLM.from_config(
            CONFIG, dtype=torch.bfloat16, attn_implementation="ours"
        )
        model.gradient_checkpointing_enable()
        optimizer = torch.optim.AdamW(model.parameters())
        tokens = torch.randint(CONFIG.vocab_size, (1, 8192))

        def step():
            logits = model(tokens).logits
            F.cross_entropy(logits[0], tokens[0]).backward()
            optimizer.step()
            optimizer.zero_grad()

        opprof(step)
