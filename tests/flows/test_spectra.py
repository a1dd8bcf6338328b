import pytest

from flows.spectra import spectra
from tests.flows.recorded import run

WALLTIME = 60


def test_three_tones_give_three_modes(api, use_profile, tmp_path):
    use_profile(workers=2)
    done = run(spectra, files=6, tapers=2, scratch=tmp_path)
    assert done.result.shape == (2, 3) and (done.result > 0).all()
    assert list(tmp_path.glob("shots-*")) == []


@pytest.mark.full_size
@pytest.mark.slurm
@pytest.mark.timeout(1800)
def test_data_on_workers_outlives_their_slurm_jobs(api, site, use_profile, tmp_path):
    job = site.runner_settings(cores=2, processes=2, memory="4GB", walltime=f"{WALLTIME}s")
    use_profile(**job, workers=2)
    done = run(spectra, files=300, tapers=30, scratch=tmp_path)
    assert site.queued() == {}
    # Without this, the run was too quick to show anything.
    assert len(done.entries("JobStarted")) >= 3
    assert done.summary["workers"]["lost"] == 0
    assert {job["cause"] for job in done.entries("JobEnded")} == {"retired"}
