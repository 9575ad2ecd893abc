# Later wins: the workload (which brings its model), the model preset, the sweep file,
# the command line.
defaults:
  - point_schema
  - hardware: auto
  - measure: standard
  - workload: grpo_loss
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

only: null          # [a,b]: the implementations to run, off-by-default ones included
output_dir: outputs
timeout_s: 600      # the limit on any one call, compilation included
find_max: null      # an integer setting, such as seq_len: search for the largest that runs
resume: false       # skip what output_dir already holds
dry_run: false      # list the points and stop
profile: false      # trace one more call of each implementation, and list its top kernels
debug: false        # run in the launcher's own process, and store nothing

hydra:
  # rlsweep names the points' folders itself, inside one folder for the launch.
  run:
    dir: ${launch_dir:}
  sweep:
    dir: ${launch_dir:}
    subdir: .
  output_subdir: null
  sweeper:
    params: {}      # Hydra cannot add a key to its own default, null
  help:
    app_name: rlsweep
    template: |
      rlsweep: benchmark sweeps for the hot paths of LLM reinforcement learning.

      Usage: ${command_line:} [-m] [GROUP=OPTION ...] [KEY=VALUE ...]

      Workloads
      ${workload_help:}

      Groups
      ${option_help:}

      Keys
      sweep=NAME, sweep=PATH             a sweep file; other overrides win over it
      seq_len, batch_size, dtype, seed   the common axes
      only=[a,b]                         the implementations to run
      output_dir, timeout_s              where results go; the limit on one call
      resume=true                        skip what has finished
      find_max=seq_len                   the largest that runs; or any integer setting
      hardware.memory_limit_gib          treat the device as this small
      hardware.devices=[0,1]             spread the points over these GPUs
      hardware.world_size=8              the ranks of multi_gpu or multi_cpu
      hardware.mesh=[2,2]                (fsdp, tp) of tpu_mesh, gpu_mesh or cpu_mesh
      hydra/launcher=slurm               one Slurm job for each point
      dry_run, profile                   list the points; write traces
      debug=true                         run in this process, for breakpoint(); store nothing
      workload.*, model.*, measure.*     see them all with --cfg job

      Examples
      ${command_line:} workload=grpo_loss model=tiny
      ${command_line:} workload=grpo_loss model=qwen3_4b -m seq_len=4096,8192
      ${command_line:} workload=grpo_step model=qwen2_5_1_5b workload.lora_rank=16
      ${command_line:} workload=rollout model=qwen2_5_1_5b
      ${command_line:} workload=generation model=opt_6_7b -m batch_size=1,8,32
      ${command_line:} workload=tp_qknorm hardware=multi_gpu hardware.world_size=8 -m batch_size=1,1024
      ${command_line:} workload=sequence_packing model=tiny hardware=cpu_mesh
      ${command_line:} sweep=grpo_seq_len resume=true
      ${command_line:} model=hf model.id=Qwen/Qwen3-8B find_max=seq_len hardware.memory_limit_gib=24
      ${command_line:} 'only=[eager,fused]' workload.beta=0.04 measure=quick
      ${command_line:} '+workload.implementations.mine={_target_:my_loss.loss,_partial_:true}'
      ${command_line:aggregate} outputs/ --output report.html
      ${command_line:ab} main . workload=grpo_loss
      ${command_line:compare} old/ new/
      ${command_line:calibrate}
      ${command_line:doctor}

      -m sweeps over comma-separated values. --version prints the release, and --hydra-help
      lists Hydra's own flags.
