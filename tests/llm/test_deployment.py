from dataclasses import replace

import pytest

import warpglass as wg
from tests.llm.configs import (
    DEEPSEEK_V3,
    DEEPSEEK_V4,
    DEEPSEEK_V32,
    GEMMA3_4B,
    GEMMA4_31B,
    GPT_OSS_120B,
    KIMI_LINEAR,
    LLAMA_8B,
    LLAMA_70B,
    MISTRAL,
    NEMOTRON_H,
    QWEN3_5_27B,
    QWEN3_30B,
)
from warpglass.hardware.catalogue import all_gpus
from warpglass.llm import ENGINES, DoesNotFit, Step, deploy, load_model
from warpglass.llm.device import ASSUMPTIONS
from warpglass.llm.formats import FORMATS
from warpglass.llm.layout import layouts
from warpglass.llm.steps import experts_touched

GIB = 1 << 30
MIXED = Step(decoding=32, context=3000, prompt_tokens=4096, prompt_context=8000)


@pytest.mark.parametrize(
    ("keys", "options", "size"),
    [
        (LLAMA_8B, {}, 131072),
        (LLAMA_8B, {"kv": "fp8"}, 65536),
        (LLAMA_8B, {"kv": "q8_0"}, 65536 * 34 / 32),
        (LLAMA_8B, {"kv": "nvfp4"}, 65536 * 9 / 16),
        (LLAMA_70B, {"gpus": 4}, 327680 / 4),
        (LLAMA_70B, {"pipeline": 2}, 327680 / 2),
        (QWEN3_30B, {"gpus": 8}, 98304 / 4),  # four KV heads, each on two GPUs
        (DEEPSEEK_V3, {"gpus": 8}, 61 * 576 * 2),  # the latent is on every GPU
        (DEEPSEEK_V32, {}, 61 * (576 + 128) * 2),
        (DEEPSEEK_V32 | {"index_topk_pattern": "FS" * 31}, {}, (61 * 576 + 31 * 128) * 2),
        (QWEN3_5_27B, {}, 16 * 2 * 4 * 256 * 2),
        (NEMOTRON_H, {}, 4 * 2 * 8 * 128 * 2),
        (GEMMA4_31B, {}, (50 * 16 * 256 + 10 * 4 * 512) * 2 * 2),
    ],
)
def test_kv_bytes_of_a_token(keys, options, size):
    assert deploy(keys, **options).kv_bytes_per_token == size


@pytest.mark.parametrize(
    ("keys", "options", "gigabytes"),
    [
        (LLAMA_8B, {}, 16.06),
        (LLAMA_70B, {"weights": "fp8"}, 72.7),
        (LLAMA_8B, {"weights": "q8_0", "engine": "llama.cpp"}, 8.54),
        (LLAMA_8B, {"weights": "q4_k_m", "engine": "llama.cpp"}, 4.92),
        (LLAMA_8B, {"weights": "q3_k_m", "engine": "llama.cpp"}, 4.02),
        (LLAMA_8B, {"weights": "q6_k", "engine": "llama.cpp"}, 6.6),
        (GPT_OSS_120B, {"weights": "mxfp4"}, 65.2),
    ],
)
def test_weights_take_what_their_checkpoints_do(keys, options, gigabytes):
    assert deploy(keys, **options).memory.weights == pytest.approx(gigabytes * 1e9, rel=0.01)


@pytest.mark.parametrize("keys", [LLAMA_8B, GEMMA3_4B, GPT_OSS_120B, QWEN3_5_27B])
def test_the_largest_batch_and_context_just_fit(keys):
    memory = deploy(keys, "h200", weights="fp8").memory
    memory = replace(memory, trained_context=None)
    batch, context = memory.largest_batch(5000), memory.longest_context(7)
    assert batch * memory.sequence_bytes(5000) <= memory.kv < (batch + 1) * memory.sequence_bytes(5000)
    assert 7 * memory.sequence_bytes(context) <= memory.kv < 7 * memory.sequence_bytes(context + 1)


def test_a_compressed_cache_keeps_an_entry_for_many_tokens():
    memory = deploy(DEEPSEEK_V4, engine="ideal").memory
    far = 21 * (512 + 128) / 4 + 20 * 512 / 128
    assert memory.sequence_bytes(1 << 20) == 2 * ((1 << 20) * far + 43 * 128 * 512)


def test_a_recurrence_keeps_a_state_of_one_size():
    assert deploy(QWEN3_5_27B, tensor=2).memory.state_bytes == 48 * (48 * 128 * 128 * 4 + 10240 * 3 * 2) / 2


def test_layers_may_differ_in_size():
    full, narrow = {"attention": {"n_heads_in_group": 4}, "ffn": {"ffn_mult": 5.25}}, {"ffn_mult": 2.625}
    blocks = [full] * 30 + [{"attention": {"no_op": True}, "ffn": narrow}] * 2
    searched = deploy(LLAMA_8B | {"model_type": "nemotron-nas", "block_configs": blocks})
    assert searched.kv_bytes_per_token == 131072 * 30 / 32
    lost = 2 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 7168 + 1)
    assert searched.model.parameters == load_model(LLAMA_8B).parameters - lost


@pytest.mark.parametrize(
    ("keys", "name", "growth"),
    [
        (DEEPSEEK_V3, "decode attention", 8),
        (DEEPSEEK_V32, "decode attention", 1),
        (DEEPSEEK_V32, "indexer", 8),
        (KIMI_LINEAR, "update state", 1),
    ],
)
def test_only_some_work_grows_with_the_context(keys, name, growth):
    def moved(context):
        calls = deploy(keys, "b200", 8).breakdown(Step(64, context)).calls
        return sum(count * operator.bytes for count, operator in calls if operator.name == name)

    assert moved(1 << 17) / moved(1 << 14) == pytest.approx(growth, rel=0.02)


def test_a_layout_that_cuts_blocks_of_weights_is_avoided_or_named():
    keys = QWEN3_30B | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    assert [deploy(keys, gpus=gpus).label for gpus in (2, 4)] == ["TP2", "TP4 EP4"]
    assert "cuts the blocks of 128" in deploy(keys, tensor=4, expert=1).notes[0]
    found = wg.llm.search(deploy(keys), wg.llm.Target(tpot_ms=50))
    assert all(768 // each.deployment.layout.expert_shards % 128 == 0 for each in found)
    assert "unevenly" in deploy(LLAMA_8B | {"intermediate_size": 14338}, tensor=4).refusal
    assert deploy(LLAMA_70B, gpus=2, engine="llama.cpp").label == "PP2"


def test_borrowed_figures_are_named():
    assert deploy(LLAMA_8B, "gb300").notes == ["these figures are borrowed from the b300: L2 size"]
    assert deploy(LLAMA_8B, "l40s").notes == []


def test_a_window_bounds_the_cache():
    memory = deploy(MISTRAL).memory
    assert memory.sequence_bytes(10**6) == memory.sequence_bytes(5000)
    assert memory.longest_context() is None


def test_others_share_the_memory_of_dgx_spark():
    alone = deploy(LLAMA_8B, "dgx-spark", engine="llama.cpp").memory
    shared = deploy(LLAMA_8B, "dgx-spark", engine="llama.cpp", other_gib=10, page_cache_gib=20).memory
    assert alone.total == 128 * GIB
    assert {"display", "operating system", "other processes", "page cache"} <= set(shared.reserves)
    assert alone.kv - shared.kv == 30 * GIB
    assert deploy(LLAMA_8B, "h100", page_cache_gib=20).memory == deploy(LLAMA_8B, "h100").memory


def test_what_does_not_fit_says_by_how_much_and_what_would():
    with pytest.raises(DoesNotFit, match=r"GiB short.*4 GPUs, or int4 weights") as refusal:
        deploy(LLAMA_70B, "h100").require_fit(32768)
    assert 70 * GIB < refusal.value.short_bytes < 80 * GIB
    assert [deploy(LLAMA_70B, "h100", gpus).fits(32768) for gpus in (2, 4)] == [False, True]


def test_too_long_a_request_is_told_the_longest():
    deployment = deploy(LLAMA_8B, "rtx4090")
    with pytest.raises(DoesNotFit, match=f"at most {deployment.memory.longest_context():,} tokens"):
        deployment.require_fit(10**6)


@pytest.mark.parametrize(
    ("keys", "gpu", "options", "layout"),
    [
        (LLAMA_70B, "h100", {"gpus": 8}, "TP8"),
        (LLAMA_70B, "h100", {"gpus": 16}, "TP8 PP2"),
        (LLAMA_70B, "gb200", {"gpus": 16}, "TP16"),
        (LLAMA_70B, "h100", {"gpus": 6}, "TP2 PP3"),
        (LLAMA_70B, "h100", {"gpus": 8, "tensor": 2}, "TP2 DP4"),
        (LLAMA_70B, "h100", {"gpus": 8, "data": 2}, "TP4 DP2"),
        (LLAMA_70B, "gb10", {"gpus": 2}, "PP2"),
        (DEEPSEEK_V3, "gb200", {"gpus": 36}, "DP36 EP36"),
        (DEEPSEEK_V3, "h200", {"expert": 8}, "TP8 EP8"),
        (DEEPSEEK_V3, "h200", {"gpus": 8, "tensor": 2, "expert": 8}, "TP2 DP4 EP8"),
    ],
)
def test_a_layout_is_completed(keys, gpu, options, layout):
    assert str(deploy(keys, gpu, **options).layout) == layout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor": 3}, "use 1, 2, 4, 8"),
        ({"gpus": 4, "tensor": 8}, "does not make up 4"),
        ({"expert": 2}, "no experts"),
        ({"pipeline": 33}, "32 layers"),
        ({"prefill": {"tensor": 2}}, "both prefill and decode"),
        ({"prefill": {"tp": 2}, "decode": {}}, "takes the degrees workers"),
        ({"prefill": {}, "decode": {"tensor": 3}}, "in decode, tensor is 3"),
        ({"prefill": {}, "decode": {}, "gpus": 4}, "have 2 between them"),
        ({"acceptance": 0.5}, "how many tokens"),
        ({"gpus": 0}, "gpus is 0"),
        ({"weights": "fp9"}, "did you mean 'fp8'"),
        ({"weights": ["fp8"]}, "unknown weight format"),
        ({"engine": "tgi"}, "unknown engine"),
        ({"memory_fraction": 90}, "memory_fraction is 90"),
        ({"assume": {"larger_m": True}}, "larger_k"),
    ],
)
def test_a_wrong_deployment_names_its_cause(options, message):
    with pytest.raises(wg.Error, match=message):
        deploy(LLAMA_8B, **options)


def test_the_ideal_engine_is_the_roofline():
    deployment = deploy(LLAMA_8B, "h100", engine="ideal")
    weights = deployment.model.active_parameters
    bandwidth = 3352e9 * wg.GPU("h100").spec.dram.read_efficiency
    assert deployment.step_seconds(Step(1, 1)) == pytest.approx(2 * weights / bandwidth, rel=0.01)
    flops = sum(count * operator.flops for count, operator in deployment.breakdown(Step(prompt_tokens=4096)).calls)
    products = 2 * 4096 * (weights - 128256 * 4096)
    assert flops == pytest.approx(products + 32 * 32 * 4 * 128 * 4096**2 / 2, rel=0.005)


@pytest.mark.parametrize("gpu", all_gpus(), ids=lambda spec: spec.name)
def test_no_engine_beats_the_ideal_one(gpu):
    for weights in (name for name, each in FORMATS.items() if not each.is_gguf):
        options = {"weights": weights, "kv": "bf16"}
        ideal = deploy(QWEN3_30B, gpu, 2, engine="ideal", **options)
        for engine in ("vllm", "sglang", "trtllm"):
            real = deploy(QWEN3_30B, gpu, 2, engine=engine, **options)
            assert all(0 < ideal.step_seconds(step) < real.step_seconds(step) for step in (Step(1, 100), MIXED))


def test_the_breakdown_adds_up_to_the_step_in_every_layout():
    base = deploy(GPT_OSS_120B, "h100", weights="mxfp4")
    for layout in layouts(base.model, 16):
        deployment = replace(base, layout=layout)
        breakdown = deployment.breakdown(MIXED)
        assert breakdown.seconds == pytest.approx(deployment.step_seconds(MIXED))
        assert breakdown.seconds == pytest.approx(sum(breakdown.causes.values()))


def test_a_batch_touches_no_more_experts_than_uniform_routing_would():
    experts = load_model(GPT_OSS_120B).experts
    assert experts_touched(experts, 1, 0.5) == 4
    assert experts_touched(experts, 16, 1e9) == pytest.approx(128 * (1 - (31 / 32) ** 16))
    assert 4 < experts_touched(experts, 16, 0.5) < experts_touched(experts, 16, 1e9)
    assert experts_touched(experts, 10**7, 0.5) == pytest.approx(128, rel=0.01)


def test_the_network_is_slower_than_nvlink():
    def links(gpu):
        return deploy(DEEPSEEK_V3, gpu, data=16, expert=16).breakdown(MIXED).causes["interconnect"]

    assert links("b200") > 1.5 * links("gb200")


def test_fusion_and_graphs_save_time():
    def seconds(step, **changes):
        return deploy(LLAMA_8B, weights="fp8", engine=replace(ENGINES["vllm"], **changes)).step_seconds(step)

    assert seconds(MIXED, fuses=False) > seconds(MIXED)
    assert seconds(Step(prompt_tokens=16), eager_us=0) < seconds(Step(prompt_tokens=16))
    assert seconds(Step(16, 100), eager_us=0) == seconds(Step(16, 100))


@pytest.mark.parametrize("name", ASSUMPTIONS)
def test_each_assumption_speeds_up_rubin_alone(name):
    def seconds(gpu, state):
        engine = replace(ENGINES["trtllm"], eager_us=0)
        return deploy(DEEPSEEK_V3, gpu, 4, weights="nvfp4", engine=engine, assume={name: state}).step_seconds(MIXED)

    assert seconds("rubin", True) < seconds("rubin", False)
    assert seconds("b200", True) == seconds("b200", False)
