# Any other argument of Lightning's Trainer can be added with +trainer.NAME=VALUE.
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
precision: 32-true
max_epochs: ${model.epochs}
max_steps: -1
limit_train_batches: null
limit_val_batches: null
log_every_n_steps: 10
num_sanity_val_steps: 0
enable_progress_bar: true
enable_model_summary: false
