"""The private interfaces that we do without where torch lacks them. The pinned torch has them all.

Any other raises when it is missing, and so fails the tests of its feature.
"""

import pkgutil

import pytest

INTERFACES = (
    "torch:_lazy_modules",
    "torch:_C._aoti",
    "torch:_C._autograd._KinetoEvent.activity_type",
    "torch:_C._autograd._KinetoEvent.structured_input_shapes",
    "torch._dynamo.eval_frame:cached_backends",
    "torch._dynamo.utils:CompilationMetrics.dynamo_cumulative_compile_time_us",
    "torch._dynamo.utils:CompilationMetrics.aot_autograd_cumulative_compile_time_us",
    "torch._dynamo.utils:CompilationMetrics.inductor_cumulative_compile_time_us",
    "torch._dynamo.utils:CompilationMetrics.backward_cumulative_compile_time_us",
    "torch._dynamo.utils:CompilationMetrics.inductor_fx_local_cache_hit_count",
    "torch._dynamo.utils:CompilationMetrics.inductor_fx_local_cache_miss_count",
    "torch._dynamo.utils:CompilationMetrics.graph_node_shapes",
    "torch._dynamo.utils:CompilationMetrics.inductor_provenance",
    "torch._dynamo.utils:CompilationMetrics.recompile_reason",
    "torch._inductor.codecache:PyCodeCache.modules",
    "torch._library.custom_ops:OPDEFS",
    "torch.compiler.config:cache_key_tag",
    "torch.distributed.tensor._sharding_prop:ShardingPropagator._propagate_tensor_meta_non_cached",
    "torch.distributed.tensor._sharding_prop:ShardingPropagator.propagate_op_sharding_non_cached",
)


@pytest.mark.parametrize("name", INTERFACES)
def test_torch_still_has(name):
    owner, _, attribute = name.rpartition("." if "." in name.partition(":")[2] else ":")
    assert hasattr(pkgutil.resolve_name(owner), attribute)
