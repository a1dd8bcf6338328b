# One flow file, deployed twice. Each deployment chooses its cluster by naming a profile.
#
#   cd flows
#   prefect work-pool create hpcdask --type process
#   prefect --no-prompt deploy --all
#   prefect worker start --pool hpcdask          # on the login node
#   prefect deployment run microscopy/slurm --job-variable env='{"PREFECT_HPCDASK_WORKERS": "2"}'
name: hpcdask-flows

# With no pull step, runs start in this folder, and find each profile in profiles/ by its name.

deployments:
  - name: local
    entrypoint: microscopy.py:microscopy
    work_pool:
      name: hpcdask
      job_variables:
        env:
          PREFECT_HPCDASK_PROFILE: local

  - name: slurm
    entrypoint: microscopy.py:microscopy
    work_pool:
      name: hpcdask
      job_variables:
        env:
          PREFECT_HPCDASK_PROFILE: slurm
