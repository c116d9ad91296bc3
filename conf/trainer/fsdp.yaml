defaults: [gpu, _self_]

devices: auto
strategy:
  _target_: lightning.pytorch.strategies.FSDPStrategy
  auto_wrap_policy:
    _target_: torch.distributed.fsdp.wrap.size_based_auto_wrap_policy
    _partial_: true
    min_num_params: 1000000
