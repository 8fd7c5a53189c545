"""Sums over timelines that are small enough to work out by hand."""

import pytest

from warpglass.report.profile import lanes
from warpglass.report.program import activity
from warpglass.report.program.activity import Activity, Cause, Track
from warpglass.report.program.records import Item, Label, Origin, Stretch
from warpglass.runtime.work import Site

LINE, WAIT = Site("a.py", 1), Site("a.py", 2)
LABEL = Label("work", "operator", Origin(LINE))


def timeline(*items, process=0, device=0, first=0, last=0, into=None):
    found = into or Activity()
    found.tracks.append(track := Track(process, device, first))
    track.last = last
    for each in items:
        if isinstance(each, Stretch):
            found.add_stretch(track, each)
        else:
            start, end, *used = each
            found.add_item(track, LABEL, Item(0, 0, start, start, start, end, 0, 0, *used))
    return found


def test_a_long_item_on_another_stream_fills_the_gaps_under_it():
    found = timeline((1, 2), (4, 5), (8, 9), (3, 10))
    assert (found.busy_us, found.idle, found.work_us) == (8, {Cause("host", LINE): 2}, 10)
    assert [len(slices) for _, slices in lanes.program_lanes(found)] == [2, 2]


def test_a_wait_is_blamed_for_no_more_idling_than_the_lead_that_it_took():
    found = timeline((0, 10), Stretch("sync", "", WAIT, 7, 10), (12, 13), (18, 19))
    assert found.idle == {Cause("host", LINE): 4, Cause("sync", WAIT): 3}


@pytest.mark.parametrize(("device", "first", "length"), [(0, 1, 30), (1, 1, 20), (1, 6, 30)])
def test_processes_overlap_only_if_they_live_together_on_different_gpus(device, first, length):
    found = timeline((0, 20), process=1, device=device, first=first, last=9, into=timeline((0, 10), last=5))
    found.close()
    assert found.end_to_end_us == length
    assert found.busy_us + sum(found.idle.values()) == pytest.approx(length)


def test_a_long_run_keeps_its_sums_and_its_peak_in_bounded_room(monkeypatch):
    monkeypatch.setattr(activity, "MOST_EVENTS", 100)
    found = timeline(*((2 * n, 2 * n + 1, 999 if n == 7777 else n % 5) for n in range(20_000)))
    [track] = found.tracks
    assert (len(track.items), found.busy_us) == (100, 20_000)
    assert len(track.samples) <= 2048
    assert max(track.samples, key=lambda each: each.used_bytes)[:2] == (pytest.approx(2 * 7777, abs=80), 999)
