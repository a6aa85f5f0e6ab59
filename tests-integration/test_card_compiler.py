"""Inductor's Triton kernels: interpreted on an emulated card, and compiled for real ones."""

import pytest

from card_jobs import KINDS, Kind, assert_close_runs, job, on_cpu, train_job
from hp_testkit.cuda import counting, needs_emulator, run_on
from hp_testkit.cuda.compiler import cubins, install, measure

pytestmark = [needs_emulator, pytest.mark.cards]
GRAPH = Kind({"graph.inductor_mode": "default"}, app="hp-graph-train")


def triton_launches(app, config):
    with counting() as used:
        assert not (said := train_job(app, config)), said
    return used.launches["triton"]


@pytest.mark.parametrize(
    ("card", "kind"),
    [
        ("T4", "qlora"),
        ("T4", GRAPH),
        ("A100", "qlora"),
        ("A100", "moe"),
        ("H100", "lora"),
        ("H100", "windows"),
        ("H100", GRAPH),
    ],
    ids=lambda one: getattr(one, "app", one),
)
def test_compiled_kernels_equal_the_cpu_and_spill_nothing(card, kind, config, models, tmp_path, monkeypatch):
    family = (KINDS[kind] if isinstance(kind, str) else kind).family
    app, config = job(kind, config, models, tmp_path)
    # The fused head needs so large a vocabulary.
    config["model.name_or_path"] = models(family, vocab_size=4099, hidden_size=64, intermediate_size=128)
    expected = on_cpu(app, config)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    assert run_on(card, triton_launches, app, config, inductor=True)
    assert_close_runs(config["output_dir"], expected, "fp16" if card == "T4" else "bf16")
    compiled = run_on(card, cubins, tmp_path / "inductor")
    assert compiled and [one for one in compiled if one.spilled] == []


def spilled_by_a_matmul():
    install(interpret=False)
    import triton
    import triton.language as tl

    globals()["tl"] = tl

    @triton.jit
    def square(x, out):
        at = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)
        tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at)))

    source = triton.compiler.ASTSource(square, {"x": "*fp16", "out": "*fp32"})
    return measure("square", triton.compile(source)).spilled


def test_a_spill_is_seen():
    assert run_on("T4", spilled_by_a_matmul) > 0


def with_a_broken_compiler(app, config):
    def fail(*_, **__):
        raise OSError("libcuda.so cannot be found")

    from torch._inductor import compile_fx

    compile_fx.fx_codegen_and_compile = fail
    return train_job(app, config)


def test_a_failed_compilation_names_its_cause(config, models, tmp_path, monkeypatch):
    app, config = job("sft", config, models, tmp_path)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    said = run_on("H100", with_a_broken_compiler, app, config, inductor=True)
    assert said and all(line.endswith("OSError: libcuda.so cannot be found") for line in said), said
