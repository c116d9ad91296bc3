name: pretrained
_target_: lightning_geom.experiments.initialisation.pretrained
architecture: ${model.name}
weights: ${oc.select:model.pretrained,null} # a torchvision name, or owner/repository on Hugging Face
