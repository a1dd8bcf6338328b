# A PBS profile as site guides have long spelt it. The old names are read as they are:
# project is account, env_extra is job_script_prologue, and extra is worker_extra_args.
cluster_class: dask_jobqueue.PBSCluster
cluster_kwargs:
  cores: 2
  processes: 2
  memory: 4GB
  queue: analysis
  project: P0000001
  resource_spec: select=1:ncpus=2:mem=4GB
  walltime: 1:00:00
  local_directory: $TMPDIR
  env_extra: export OMP_NUM_THREADS=1
  extra: ["--lifetime", "55m", "--lifetime-stagger", "4m"]
adapt_kwargs:
  minimum_jobs: 3
  maximum_jobs: 3
# If the queue never grants all three jobs, the run goes on with what it has.
gate: 6
