import shlex
from pathlib import Path

import pytest

from hpcflow.cluster import describe, open_cluster
from hpcflow.cluster.batch.job_script import make_job
from hpcflow.cluster.profile import QUEUES, read_profile
from hpcflow.errors import InputError

SHIPPED = Path(__file__).parents[2] / "workflows/profiles"
BATCH = "kind: slurm\nwalltime: 1h\nmemory: 4GB\n"


@pytest.fixture
def profile(tmp_path):
    def write(text):
        (tmp_path / "site.yaml").write_bytes(text.encode())
        return tmp_path / "site.yaml"

    return write


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_profiles_read_alike_as_windows_saves_them(path, profile):
    assert read_profile(profile("\ufeff" + path.read_text().replace("\n", "\r\n"))) == read_profile(path)


@pytest.mark.parametrize("spelling", ["01:30:00", '"1:30:00"', "0-01:30:00", "90m", "90 min", "1.5h", "1.5 Hours"])
def test_spellings_of_a_time(spelling, profile):
    assert read_profile(profile(BATCH.replace("1h", spelling).replace("slurm", "SLURM"))).walltime == 5400


@pytest.mark.parametrize(
    ("text", "messages"),
    [
        ("", ["starts with `kind:`"]),
        ("kind: slrum", ["site.yaml:1:7", "did you mean 'slurm'"]),
        ("kind: local\nworker: 2\nthreads: 0", [":2:1", "did you mean 'workers'", ":3:10: threads: expected"]),
        ("kind: local\nworkers: 1\nworkers: 2", [":3:1", "given twice"]),
        ("kind: local\nworkers: true", ["expected a number, but found true"]),
        ("kind: slurm\nwalltime: 30\nmemory: 64", ["hours:minutes:seconds", "240GB"]),
        (BATCH.replace("1h", "1:30"), ["hours:minutes:seconds"]),
        (BATCH + "jobs: {min: 3, max: 2}", ["min is 3, which is above max"]),
        (BATCH + "jobs: {mx: 2}", [":4:8", "did you mean 'max'"]),
        (BATCH + "lifetime: 2h", ["below the walltime"]),
        (BATCH + 'queue: "a\\nrm x"', ["queue: expected one line"]),
        ("kind: scheduler", ["address or its file"]),
        ("kind: scheduler\nfile: gone.json", ["there is no file"]),
        ("kind: local\n" + "#" * 70_000, ["at most 64 KiB"]),
        ("kind: local\nworkers: " + "[" * 5000, ["nest at most"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_named_with_their_place(text, messages, profile):
    with pytest.raises(InputError) as refusal:
        read_profile(profile(text))
    assert all(message in str(refusal.value) for message in messages), refusal.value


def test_the_gpu_profile_asks_slurm_for_its_gpus(tmp_path):
    script = make_job(read_profile(SHIPPED / "slurm_gpu.yaml"), "tls://head:1", "job1", tmp_path / "a b").job_script()
    assert {"#SBATCH --gres=gpu:4", "#SBATCH -t 04:00:00", "#SBATCH --cpus-per-task=16"} <= set(script.splitlines())
    assert str(tmp_path / "a b/job-spec") in shlex.split(script.splitlines()[-1])


@pytest.mark.parametrize("kind", QUEUES)
def test_every_queue_gets_its_name_and_account(kind, profile, tmp_path):
    text = BATCH.replace("slurm", kind) + "queue: long\naccount: 04711"
    header = make_job(read_profile(profile(text)), "tls://head:1", "job1", tmp_path).job_header
    assert "long" in header and "04711" in header and "01:00" in header


@pytest.fixture
def header(profile, tmp_path):
    def lines(kind, more):
        text = f"kind: {kind}\nwalltime: 1h\nworkers: 3\nthreads: 2\n{more}"
        job = make_job(read_profile(profile(text)), "tls://head:1", "job1", tmp_path)
        return [
            line.partition(" ")[2] for line in job.job_script().splitlines() if line[:2] != "#!" and line[:1] == "#"
        ]

    return lines


@pytest.mark.parametrize(
    ("kind", "more", "expected"),
    [
        ("slurm", "memory: 240G", ["--mem=240G", "--cpus-per-task=6"]),
        ("slurm", "memory: 1500M", ["--mem=1500M"]),
        ("slurm", "memory: 1.5GiB", ["--mem=1536M"]),
        ("slurm", "memory: 240GB", ["--mem=228882M"]),
        ("pbs", "memory: 240G", ["-l select=1:ncpus=6:mem=240GB"]),
        ("moab", "memory: 10.5g", ["-l select=1:ncpus=6:mem=10752MB"]),
        ("lsf", "memory: 12G", ["-n 6", f"-M {12 * 1024 * 1024}"]),
        ("sge", "memory: 12G", ["-pe smp 6", "-l mem_free=2G"]),
        ("sge", "memory: 12G\nparallel_environment: omp\nmemory_resource: h_vmem", ["-pe omp 6", "-l h_vmem=2G"]),
        ("slurm", "memory: 12G\nnodes: 4", ["--nodes=4", "--ntasks-per-node=3", "--cpus-per-task=2", "--mem=12G"]),
        ("pbs", "memory: 12G\nnodes: 4", ["-l select=4:ncpus=6:mpiprocs=3:mem=12GB", "-l place=scatter"]),
        ("lsf", "memory: 12G\nnodes: 4", ["-n 12", '-R "span[ptile=3] affinity[core(2)]"']),
        ("oar", "memory: 12G", ["-l /nodes=1/core=6,walltime=01:00:00", "-p memcore>=2048"]),
    ],
)
def test_the_header_asks_for_the_profiles_cores_and_memory(header, kind, more, expected):
    assert set(expected) <= set(header(kind, more))


@pytest.mark.parametrize(
    ("kind", "more", "gone", "kept"),
    [
        ("slurm", "omit: [--mem]", "--mem=4G", "-n 1"),
        ("slurm", "omit: [-n]\nqueue: big-nodes", "-n 1", "-p big-nodes"),
        ("slurm", "directives: [--mem-per-cpu=1G]", "--mem=4G", "--mem-per-cpu=1G"),
        ("slurm", "nodes: 2", "-n 1", "--nodes=2"),
        ("lsf", "nodes: 2", '-R "span[hosts=1]"', "-n 6"),
        ("sge", "directives: [-pe mpi 6]", "-pe smp 6", "-pe mpi 6"),
        ("oar", "omit: [-p]", "-p memcore>=683", "-n hpcflow"),
    ],
)
def test_a_line_of_the_header_can_be_left_out(header, kind, more, gone, kept):
    lines = header(kind, f"memory: 4G\n{more}")
    assert gone in header(kind, "memory: 4G") and gone not in lines and kept in lines


def test_omitting_a_line_that_is_not_there_is_refused(header):
    with pytest.raises(InputError, match=r"omits '--memory', but no line .* --mem=4G"):
        header("slurm", "memory: 4G\nomit: [--memory]")


def test_a_scheduler_by_address_and_tls_files(two_workers, profile, tmp_path):
    tls = two_workers.security.get_tls_config_for_role("client")
    (tmp_path / "cert.pem").write_text(tls["cert"])
    (tmp_path / "key.pem").write_text(tls["key"])
    text = f"kind: scheduler\naddress: {two_workers.scheduler.address}\n"
    with open_cluster(profile(text + "tls: {ca_file: cert.pem, cert: cert.pem, key: key.pem}")) as client:
        assert describe(client).workers == 2
    with pytest.raises(InputError, match="Cannot reach the scheduler"), open_cluster(profile(text)):
        pass
    with pytest.raises(InputError, match="Leave out --workers"):
        open_cluster(profile(text), workers=3)


def test_a_count_may_stand_in_quotes(tmp_path):
    (tmp_path / "site.yaml").write_text('kind: local\nworkers: "4"')
    assert read_profile(tmp_path / "site.yaml").workers == 4


@pytest.mark.parametrize(("written", "meant"), [("4", (0, 4)), ("{min: 4}", (4, 4)), ("{min: 0}", (0, 1))])
def test_short_ways_to_give_the_number_of_jobs(profile, written, meant):
    jobs = read_profile(profile(f"{BATCH}jobs: {written}")).jobs
    assert (jobs.min, jobs.max) == meant
