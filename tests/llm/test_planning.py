"""Split serving, prefix caches, speculation, and the fewest GPUs for a load."""

import math
from dataclasses import replace

import pytest
from pytest import approx

import warpglass as wg
from tests.llm.configs import DEEPSEEK_V3, LLAMA_8B, LLAMA_70B, QWEN3_30B
from warpglass.llm import Request, Step, Target, Workload, deploy, estimate, plan, search, simulate, synthetic

WIDE = {"data": 8, "expert": 8}


def both(deployment, clients, prompt=2048, answer=256, **load):
    quick = estimate(deployment, concurrency=clients, input_tokens=prompt, output_tokens=answer, **load)
    return quick, simulate(deployment, synthetic(prompt, answer, concurrency=clients, **load))


@pytest.mark.parametrize(
    ("keys", "options", "clients"),
    [
        (LLAMA_8B, {"prefill": {}, "decode": {}}, 1),
        (LLAMA_8B, {"prefill": {"workers": 2}, "decode": {}}, 32),
        (LLAMA_8B, {"prefill": {}, "decode": {"workers": 2}}, 128),
        (LLAMA_8B, {"prefill": {"workers": 2}, "decode": {}, "max_batch": 16}, 64),
        (QWEN3_30B, {"prefill": {"data": 4, "expert": 4}, "decode": WIDE}, 128),
        (QWEN3_30B, WIDE, 128),
        (LLAMA_8B, {"speculate": 3}, 16),
    ],
)
def test_the_closed_form_follows_the_batcher(keys, options, clients):
    quick, slow = both(deploy(keys, **options), clients)
    assert quick.tpot_ms == approx(slow.tpot_ms, rel=0.15)
    assert quick.tokens_per_s == approx(slow.tokens_per_s, rel=0.15)
    assert quick.held_back_by == slow.held_back_by


def test_no_prompt_stalls_a_decoding_pool():
    split = deploy(LLAMA_8B, prefill={"workers": 3}, decode={})
    found = simulate(split, synthetic(4096, 256, concurrency=16, spread=0))
    assert (split.gpus, split.label) == (4, "prefill 3 x 1 GPU, decode 1 GPU")
    assert found.tpot.p99 <= 1010 * split.step_seconds(Step(16, 4352))
    assert found.tpot_ms < 0.8 * simulate(deploy(LLAMA_8B), synthetic(4096, 256, concurrency=16)).tpot_ms


def test_a_cache_crosses_the_network_only_between_domains():
    def gb_per_s(gpu, workers):
        return (
            32768
            * 131072
            / deploy(LLAMA_8B, gpu, prefill={"workers": workers}, decode={}).transfer_seconds(32768)
            / 1e9
        )

    assert 40 < gb_per_s("b200", 8) < 50 < 500 < gb_per_s("b200", 7) < 900
    assert gb_per_s("gb200", 8) > 500


def test_a_workers_replicas_share_their_experts():
    def weights(**degrees):
        return deploy(DEEPSEEK_V3, "gb300", weights="fp8", prefill=WIDE, decode=degrees).memory.weights

    routed = 58 * 256 * 3 * 7168 * 2048
    assert weights(**WIDE) - weights(data=32, expert=32) == approx(routed * (1 / 8 - 1 / 32), rel=0.01)
    assert weights(data=8) == weights(**WIDE) == weights(workers=3, tensor=1, data=8, expert=4)


def test_a_hit_rate_leaves_only_the_rest_to_compute():
    deployment = deploy(LLAMA_8B, engine="ideal")
    rest = 1000 * deployment.step_seconds(Step(prompt_tokens=2048, prompt_context=6144))
    assert [each.ttft_ms for each in both(deployment, 1, 8192, prefix_hit_rate=0.75)] == approx([rest, rest], rel=0.02)


def chats(users, rounds, tokens=8192):
    """Each user sends the same prompt again and again, a second after the one before."""
    requests = tuple(Request(tokens, 2, turn) for turn in range(users * rounds))
    blocks = [tuple(((turn % users, block), 512) for block in range(tokens // 512)) for turn in range(len(requests))]
    return Workload(requests, blocks=tuple(blocks))


def holding(tokens, **options):
    roomy = deploy(LLAMA_8B, engine="ideal", **options)
    return replace(roomy, other_bytes={"": roomy.memory.kv - tokens * 131072})


def test_blocks_stay_while_there_is_room_and_then_go_to_the_host():
    fits, thrashes, offloads = (
        simulate(each, chats(4, 5)) for each in (holding(40000), holding(20000), holding(20000, offload_gib=8))
    )
    assert [each.prefix_hit_rate for each in (fits, thrashes, offloads)] == approx([0.8, 0, 0.8], abs=0.001)
    loading = 1000 * 8192 * 131072 / (offloads.deployment.gpu.host.to_device_bandwidth * 1e9)
    assert offloads.ttft.p50 - fits.ttft.p50 == approx(loading, rel=0.01)


def test_a_router_sends_a_prompt_where_its_prefix_is():
    assert simulate(deploy(LLAMA_8B, data=2), chats(3, 4)).prefix_hit_rate == approx(0.75, abs=0.001)


def test_running_requests_share_the_memory_of_their_prefix():
    together = replace(chats(1, 8), requests=(Request(8192, 100),) * 8)
    assert simulate(holding(20000), together).batch > 7
    assert simulate(holding(20000), replace(together, blocks=())).batch < 2.1


def test_speculation_gains_when_a_step_waits_for_memory():
    def tpot(clients, **options):
        return estimate(LLAMA_70B, "h200", 4, concurrency=clients, input_tokens=64, **options).tpot_ms

    gain = 1 + 0.8 + 0.8**2 + 0.8**3
    assert 0.7 * gain < tpot(1) / tpot(1, speculate=3, acceptance=0.8) < gain
    assert tpot(512, speculate=3, acceptance=0.5) > tpot(512)
    assert tpot(1, speculate=3, draft=LLAMA_8B) > tpot(1, speculate=3)
    drafted = deploy(LLAMA_70B, "h200", 4, speculate=3, draft=LLAMA_8B).memory.weights
    assert drafted == deploy(LLAMA_70B, "h200", 4).memory.weights + deploy(LLAMA_8B, "h200", 4).memory.weights


def test_the_search_splits_where_prompts_would_stall_the_batch():
    target, base = Target(ttft_ms=3000, tpot_ms=20), deploy(DEEPSEEK_V3, "gb200", weights="nvfp4", engine="trtllm")
    split, together = (search(base, target, 8192, 1024, split=each)[0] for each in (True, False))
    assert split.deployment.prefill and target.excess(split) <= 1
    assert split.tokens_per_s_per_gpu > 1.1 * together.tokens_per_s_per_gpu
    assert {each.deployment.gpus for each in search(base, target, 8192, 1024, gpus=24)} == {24}


@pytest.mark.parametrize("target", [Target(ttft_ms=150, tpot_ms=15, percentile=99), Target(tpot_ms=12)])
def test_no_fewer_gpus_than_the_plans_meet_the_target(target):
    base, load = deploy(LLAMA_8B), synthetic(rate=40, output_tokens=64, requests=300)
    best = plan(base, load, target, split=False)[0]
    assert target.excess(best) <= 1 < best.deployment.gpus
    for gpus in range(1, best.deployment.gpus):
        for tensor in (each for each in (1, 2, 4) if gpus % each == 0):
            assert target.excess(simulate(deploy(LLAMA_8B, gpus=gpus, tensor=tensor), load)) > 1
    assert plan(base, load, target)[0].deployment.gpus <= best.deployment.gpus


def test_without_a_target_the_plan_keeps_up_for_good():
    """The sample is too short for a queue to show."""
    best = plan(deploy(LLAMA_8B), synthetic(rate=500, requests=100))[0].deployment
    most = estimate(best, concurrency=256 * best.replicas).tokens_per_s / 256
    assert most == approx(500, rel=0.2)


def test_a_plan_out_of_reach_says_what_is_nearest():
    with pytest.raises(wg.Error, match=r"meets 1 ms to the first token at p90\. The nearest"):
        plan(deploy(LLAMA_8B), synthetic(rate=1, requests=20), Target(ttft_ms=1, percentile=90))


def test_energy_and_cost_follow_the_throughput():
    found = estimate(LLAMA_8B, "h100", 2, concurrency=64)
    hours = 1e6 / found.tokens_per_s / 3600
    assert found.kwh_per_million_tokens == approx(1.4 * hours)
    assert found.cost_per_million_tokens(gpu_hour_price=3, kwh_price=0.1) == approx((6 + 0.14) * hours)
    with pytest.raises(wg.Error, match="gpu_hour_price is nan"):
        found.cost_per_million_tokens(math.nan)
    with pytest.raises(wg.Error, match="power is not known"):
        estimate(LLAMA_8B, "rubin").cost_per_million_tokens(kwh_price=1)


def test_no_gpus_are_not_taken_for_any_number():
    deployment = deploy(LLAMA_8B)
    with pytest.raises(wg.Error, match="gpus is 0"):
        plan(deployment, synthetic(rate=1, requests=10), gpus=0)
    with pytest.raises(wg.Error, match="gpus is 0"):
        search(deployment, Target(tpot_ms=50), gpus=0)


def test_a_search_takes_a_whole_float_for_its_gpus_as_deploy_does():
    deployment, target = deploy(LLAMA_8B, "h100"), Target(tpot_ms=20)
    assert search(deployment, target, gpus=2.0) == search(deployment, target, gpus=2)
