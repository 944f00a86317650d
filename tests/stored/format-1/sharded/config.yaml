steps: 12
batch_size: 6
seed: 0
clip:
precision: fp32
sync_batch_norm: false
sync_every:
block_momentum:
micro_batch:
workers:
compile: auto
deterministic: false
device: cpu
threads:
recompute: false
shard: true
backend: auto
timeout: 300.0
log_every: 4
eval_every: 5
save_every: 5
save_minutes: 15.0
keep: 3
accept: []
