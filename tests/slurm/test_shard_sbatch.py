from tests.data.support import contents, json_lines, numbered, shard
from tests.slurm.test_train_sbatch import cluster, folder, pytestmark  # noqa: F401
from tests.support import ROOT


def test_an_array_writes_the_shards_of_one_command_and_one_with_gaps_is_refused(cluster, folder):  # noqa: F811
    for n in range(6):
        json_lines(folder / f"my texts/{n}.jsonl", numbered(30, f"file {n}"))
    options = ["--shard-tokens=500", "--shuffle", "--held-out=0.1"]
    script = ["--cpus-per-task=1", ROOT / "slurm/shard.sbatch", "my texts/*.jsonl", "--tokenizer=bytes", *options]
    whole = cluster.submit("--array=1-3", *script, "--out=my shards", cwd=folder)
    gaps = cluster.submit("--array=0,2", *script, "--out=never", cwd=folder)
    cluster.wait_for_all_jobs()

    def logs(job):
        return "".join(log.read_text() for log in folder.glob(f"*-{job}-*.log"))

    assert cluster.state(whole).split() == ["COMPLETED"] * 3, logs(whole)
    assert contents(folder / "my shards") == contents(shard(folder / "local", folder / "my texts", *options))
    assert "one unbroken range" in logs(gaps) and not (folder / "never").exists()
