"""The platform catalogue, and users' own platform files."""

import pytest

import warpglass as wg
from warpglass.hardware.platform import all_platforms, find_platform, with_gpu


def written(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "mine.toml"
    path.write_bytes(text.encode(encoding))
    return path


def test_only_vera_platforms_are_projections():
    assert {platform.name: platform.is_projection for platform in all_platforms()} == {
        "dgx-spark": False,
        "x86": False,
        "grace": False,
        "gb200-nvl72": False,
        "vera": True,
        "vera-rubin-nvl72": True,
    }
    assert with_gpu(find_platform("x86"), "rubin").is_projection


def test_every_catalogue_figure_names_a_source_and_none_of_veras_passes_as_known():
    for platform in all_platforms():
        assert not [key for key, origin in platform.provenance.items() if origin.source.endswith(".toml")]
    assert all(origin.mark for origin in find_platform("vera-rubin-nvl72").provenance.values())


@pytest.mark.parametrize(("rack", "chip"), [("GB200 NVL72", "grace"), ("vera_rubin_nvl72", "Vera")])
def test_a_rack_is_36_superchips(rack, chip):
    rack, chip = find_platform(rack), find_platform(chip)
    assert (rack.gpus, rack.cpus, rack.cpu, rack.gpu) == (36 * chip.gpus, 36 * chip.cpus, chip.cpu, chip.gpu)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_overrides_its_base(tmp_path, encoding):
    mine = find_platform(written(tmp_path, 'base = "x86"\r\ngpu = "h200"\r\n[cpu]\r\ncores = 96\r\n', encoding))
    assert (mine.name, mine.basis, mine.gpu.name, mine.cpu.cores, mine.cpus) == ("mine", "described", "h200", 96, 2)
    assert mine.provenance["cpu.cores"].source == "mine.toml"


def test_a_file_built_on_announcements_stays_a_projection(tmp_path):
    assert find_platform(written(tmp_path, 'base = "vera"\ngpu = "h100"')).is_projection


def test_a_whole_description_finds_its_gpu_beside_it(tmp_path):
    (tmp_path / "half.toml").write_text('base = "h100"\nsms = 66')
    text = 'gpu = "half.toml"\ngpus = 1\ncpus = 1\ncpu = {cores = 8, speed = 1, l3_bytes = 0}\n'
    mine = find_platform(written(tmp_path, text + "memory = {bytes = 64_000_000_000, bandwidth = 80}"))
    assert (mine.gpu.sms, mine.cpu.threads_per_core, mine.unified) == (66, 1, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "missing 'gpus', 'cpus', .*'gpu'"),
        ('format = 2\nbase = "x86"', "has format 2"),
        ('base = "x68"', "'base' names an unknown platform"),
        ('base = "x86"\ncores = 4', "did you mean 'cpu.cores'"),
        ('base = "x86"\ncpu.speed = nan', "'cpu.speed'.* must be a number"),
        ('base = "x86"\ncpu.cores = 8', "leaves no core"),
        ('base = "x86"\nmemory.bytes = 2_000_000', "leaves nothing"),
        ('base = "x86"\ngpu = 7', "'gpu' is 7"),
        ('base = "x86"\ngpu = "h101"', "unknown GPU 'h101'"),
        ('base = "x86"\nunified = "yes"', "true or false"),
        ('base = "x86"\nunified = true', "one GPU a CPU"),
        ('base = "x86"\nbasis = ["validated"]', "'basis' is"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    with pytest.raises(wg.Error, match=f"mine.toml.*{message}"):
        find_platform(written(tmp_path, text))


def test_wrong_names():
    with pytest.raises(wg.Error, match="did you mean 'grace'"):
        find_platform("grac")
    with pytest.raises(wg.Error, match="cannot take a h100"):
        with_gpu(find_platform("spark"), "h100")
