"""Feeds in several processes: the ranks of a torchrun job, and the workers of a DataLoader."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.distributed
from torch.utils.data import DataLoader

import samefeed as sf
from onnx_models import build, lookup, relu, save
from samefeed._cli import bench, main
from samefeed._cli.ranks import Job, Shard
from samefeed._cli.report import figures, show_report
from samefeed._cli.timing import Timings
from samefeed._device import Device
from samefeed._machine import usable_cores
from torchrun_jobs import LOOPBACK_INTERFACE, PATIENCE, finished, torchrun

EXAMPLE = Path(__file__).parents[1] / "examples" / "distributed_training.py"

# A DataLoader warns of more workers than cores, which only costs time here.
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def no_outer_job(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)


# shard="auto"


def first_rows(shard="auto"):
    return sf.Feed(sf.Arrays(np.arange(60)), 2, shard=shard)[0].tolist()


def test_auto_is_one_process_when_nothing_says_otherwise():
    assert first_rows() == [0, 1]
    assert len(sf.Feed(sf.Arrays(np.arange(60)), 2, shard="auto")) == 30


def test_auto_reads_the_environment_and_only_when_asked(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert (first_rows(), first_rows(None), first_rows((1, 3))) == ([4, 5], [0, 1], [2, 3])


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "1"}, "RANK='1' and WORLD_SIZE=None"),
        ({"WORLD_SIZE": "2"}, "RANK=None and WORLD_SIZE='2'"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK='one'"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "rank 2 is outside a world of 2"),
    ],
)
def test_auto_refuses_half_an_environment(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        first_rows()


def test_auto_prefers_the_process_group(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert first_rows() == [0, 1]
    finally:
        torch.distributed.destroy_process_group()
    assert first_rows() == [4, 5]


# Training under torchrun


def test_a_job_killed_on_two_ranks_ends_on_one_as_if_unbroken(tmp_path):
    broken, unbroken = tmp_path / "broken.pt", tmp_path / "unbroken.pt"
    # An epoch is 78 steps, so a checkpoint every 25 falls inside one.
    training = (EXAMPLE, "--every=25", "--checkpoint")
    with torchrun(2, *training, broken, "--batch-size=128", "--epochs=1000") as job:
        assert job.stdout.readline().startswith("step 25:"), finished(job)
    assert job.returncode != 0
    at_kill = torch.load(broken)
    assert at_kill["feed"]["row"] == at_kill["step"] % 78 * 256 > 0

    epochs = f"--epochs={at_kill['feed']['epoch'] + 2}"
    with (
        torchrun(1, *training, broken, "--batch-size=256", epochs) as resumed,
        torchrun(2, *training, unbroken, "--batch-size=128", epochs) as whole,
    ):
        results = finished(resumed), finished(whole)
    assert [status for status, _, _ in results] == [0, 0], results
    assert results[0][1].startswith(f"resumed after step {at_kill['step']},")

    found, expected = torch.load(broken), torch.load(unbroken)
    assert (found["step"], found["feed"]) == (expected["step"], expected["feed"])
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=1e-5)
    assert (at_kill["model"]["0.weight"] - found["model"]["0.weight"]).abs().max() > 1e-2


# `samefeed bench` under torchrun


@pytest.mark.filterwarnings("ignore:.*the model cannot take")
def test_bench_reports_each_rank_the_total_and_a_replay(tmp_path, capsys):
    """Log(0) is not finite. With this seed, only rank 1 meets a zero, at step 2."""
    model = build("float[batch, 1] x", "y = Log(x)", "float[batch, 1] y")
    path, source = save(model, tmp_path), sf.Random({"x": sf.Field((1,), values=sf.Integers(0, 9))})
    seed = next(
        seed
        for seed in range(10_000)
        if np.flatnonzero(sf.Feed(source, 24, seed=seed)[0]["x"] == 0).tolist() == [15]
    )
    flags = ["--batch-size=3", "--values=x=integers:0,9", f"--seed={seed}", "--warmup=1"]
    with torchrun(2, "-m", "samefeed", "--", "bench", path, *flags, "--steps=3", "--json") as job:
        status, out, err = finished(job)

    report = json.loads(out)
    ranks, found = report["ranks"], report["not_finite"]
    assert [(run["rank"], run["device"]) for run in ranks] == [(0, "cpu"), (1, "cpu")]
    slowest = min(run["samples_per_second"] for run in ranks)
    assert report["samples_per_second"] == pytest.approx(2 * slowest)
    assert report["latency_ms"]["max"] == max(run["latency_ms"]["max"] for run in ranks)
    assert [run["not_finite"] for run in ranks] == [None, found]
    assert (status, found["rank"], found["step"], found["count"]) == (1, 1, 2, 1)
    assert err.count("rank 1: output 'y' is not finite at step 2") == 1

    show_report(report)
    text = capsys.readouterr().out
    for run in ranks:
        rate = f"{run['samples_per_second']:,.1f} samples/s"
        assert re.search(rf"^{run['rank']} +{re.escape(run['machine'])} +cpu .*{rate}", text, re.M)
    assert re.search(rf"Total.*Throughput +{report['samples_per_second']:,.1f}", text, re.S)

    replay = shlex.split(found["replay"])[1:]
    assert main(replay) == 1
    assert "rank 1: output 'y' is not finite at step 2" in capsys.readouterr().err
    assert main([word.replace("1/2", "0/2") for word in replay]) == 0
    assert re.search("^Shard +0/2$", capsys.readouterr().out, re.M)


def test_bench_prints_one_report_and_succeeds(tmp_path):
    with torchrun(2, "-m", "samefeed", "bench", save(relu(), tmp_path), "--steps=2") as job:
        status, out, err = finished(job)
    assert status == 0, err
    assert re.findall(r"^(Model|Rank|\d|Total) ", out, re.M) == ["Model", "Rank", "0", "1", "Total"]


def test_a_point_that_fails_on_one_rank_loses_no_other(tmp_path):
    """Rows 3 and 5 are out of range. At step 1, rank 1 meets one, then rank 0, then neither."""
    path, data = save(lookup(5), tmp_path), tmp_path / "ids.npy"
    np.save(data, np.array([0, 0, 0, 5, 0, 5, *[0] * 6])[:, None])
    flags = [f"--data={data}", "--batch-size=1,2,3", "--start=1", "--warmup=0", "--steps=1"]
    with torchrun(2, "-m", "samefeed", "--", "bench", path, *flags, "--json") as job:
        status, out, _ = finished(job)
    first, second, last = json.loads(out)["points"]
    assert (status, first["error"][:7], second["error"][:7]) == (1, "rank 1:", "rank 0:")
    assert "--shard 1/2" in first["replay"]
    assert (last["error"], len(last["ranks"])) == (None, 2)
    assert last["threads"] == max(usable_cores() // 2, 1)


@pytest.mark.parametrize(
    ("ranks", "flags", "variable", "used"),
    [(1, [], "", 0), (3, [], "", 2), (16, [], "", 1), (3, ["--threads=5"], "", 5), (3, [], "1", 0)],
)
def test_local_ranks_share_the_cores(monkeypatch, threads, tmp_path, ranks, flags, variable, used):
    run, seen = onnxruntime.InferenceSession.run_with_iobinding, set()

    def recording(session, binding):
        seen.add(session.get_session_options().intra_op_num_threads)
        run(session, binding)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", recording)
    monkeypatch.setattr(bench, "joined_job", lambda _: nullcontext(Job(Shard(), local_ranks=ranks)))
    monkeypatch.setattr("samefeed._cli.resources.usable_cores", lambda: 8)
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", variable)
    assert main(["bench", save(relu(), tmp_path), "--steps=1", *flags]) == 0
    assert seen == {used}


def test_the_total_is_all_samples_over_the_slowest_ranks_time():
    total = figures([Timings([1, 1], [1, 1]), Timings([1, 1], [3, 5])], batch_size=10)
    assert (total["samples_per_second"], total["latency_ms"]["mean"]) == (4, 2500)
    assert total["feed_share"] == pytest.approx(4 / 14)


@pytest.mark.parametrize(("given", "used"), [("cuda", "cuda:3"), ("cuda:0", "cuda:0")])
def test_plain_cuda_is_the_local_ranks_device(monkeypatch, capsys, given, used):
    def refuse(device):
        raise RuntimeError(f"asked for {device}")

    monkeypatch.setattr(bench, "joined_job", lambda _: nullcontext(Job(Shard(7, 8), local_rank=3)))
    monkeypatch.setattr(Device, "check", refuse)
    assert main(["bench", "--device", given]) == 1
    assert f"asked for {used}" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*the model accepts")
def test_a_failed_step_names_its_rank_and_replays_its_shard(tmp_path, capsys):
    path = save(lookup(5), tmp_path)
    assert main(["bench", path, "--values=ids=constant:5", "--shard=2/4"]) == 1
    assert re.search(r"rank 2: step 0 failed.*\n.*--shard 2/4", capsys.readouterr().err)


def test_bench_waits_for_no_peer_outside_torchrun(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["bench", save(relu(), tmp_path), "--steps=1", "--json"]) == 0
    assert "ranks" not in json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("shard", ["2/2", "1", "0/0", "a/b"])
def test_a_bad_shard_is_a_usage_error(shard, capsys):
    assert main(["bench", f"--shard={shard}"]) == 2
    assert "expected RANK/WORLD" in capsys.readouterr().err


def test_torchrun_and_a_shard_contradict(monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    assert main(["bench", "--shard=0/2"]) == 1
    assert "leave out --shard" in capsys.readouterr().err


# Inside a torch DataLoader


def shuffled(rows=43, **options):
    return sf.Feed(sf.Arrays(np.arange(rows)), 4, order="shuffle", **options)


def epoch_of(feed, epoch):
    return [feed.rows(step, epoch).tolist() for step in range(len(feed))]


def loaded(loader):
    return [batch.tolist() for batch in loader]


def forked(feed, workers, **options):
    context = "fork" if workers else None
    return DataLoader(feed, None, num_workers=workers, multiprocessing_context=context, **options)


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("options", [{}, {"to": "torch"}, {"shard": (1, 2)}, {"rows": 5}])
def test_each_batch_comes_once_and_in_order(workers, options):
    feed = shuffled(**options)
    loader = forked(feed, workers)
    assert len(loader) == len(feed)
    for epoch in (0, 5):
        feed.set_epoch(epoch)
        assert loaded(loader) == epoch_of(feed, epoch)


def test_without_workers_epochs_advance_by_themselves():
    feed = shuffled()
    loader = forked(feed, 0)
    assert [loaded(loader) for _ in range(2)] == [epoch_of(feed, 0), epoch_of(feed, 1)]


@pytest.mark.parametrize(("start", "rows"), [("fork", 43), ("fork", 3), ("spawn", 43)])
def test_persistent_workers_go_from_epoch_to_epoch(start, rows):
    feed = shuffled(rows)
    feed.set_epoch(2)
    loader = DataLoader(
        feed, None, num_workers=2, multiprocessing_context=start, persistent_workers=True
    )
    assert [loaded(loader) for _ in range(3)] == [epoch_of(feed, epoch) for epoch in (2, 3, 4)]


@pytest.mark.parametrize("steps", [4, 5, 6, 7])
def test_persistent_workers_all_take_the_next_epoch_after_a_break(steps):
    """They work ahead, so at the break some may have finished the epoch and others not."""
    feed = shuffled(4 * steps)
    loader = forked(feed, 2, persistent_workers=True)
    next(iter(loader))
    assert loaded(loader) == epoch_of(feed, 1)


def test_workers_resume_from_a_state():
    earlier, feed = shuffled(), shuffled()
    for _ in zip(range(3), earlier, strict=False):
        pass
    feed.load_state_dict(earlier.state_dict())
    assert loaded(forked(feed, 2)) == epoch_of(feed, 0)[3:]


def test_workers_share_an_endless_feed():
    feed = sf.Feed(sf.Random({"x": sf.Field((2,))}), 3)
    for step, batch in zip(range(7), forked(feed, 2), strict=False):
        np.testing.assert_array_equal(batch["x"], feed[step]["x"])


def test_torch_may_be_imported_after_the_feed_is_built():
    script = """if True:
        import sys, numpy, samefeed
        feed = samefeed.Feed(samefeed.Arrays(numpy.arange(43)), 4, order="shuffle")
        feed.set_epoch(1)
        assert "torch" not in sys.modules
        from torch.utils.data import DataLoader
        loader = DataLoader(feed, None, num_workers=2, multiprocessing_context="fork")
        print([batch.tolist() for batch in loader])
    """
    out = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=PATIENCE)
    assert json.loads(out) == epoch_of(shuffled(), 1)
