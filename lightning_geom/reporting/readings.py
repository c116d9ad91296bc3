"""A sentence on how to read each main quantity. `docs/quantities.md` has them all, with their formulas."""

_CONTROL = "It is about the classes only as far as it leaves the pale line, which has the labels permuted."
READINGS = {
    "knn_accuracy": "How often a sample's nearest neighbour has its class.",
    "knn_r2": "How well a sample's five nearest neighbours predict its target. Unrelated features give about -0.2.",
    "retrieval_accuracy": "How often a row's nearest row in the other layer is its partner.",
    "boundary_margin_lift": "The class margin over that with permuted labels. At 1 the classes play no part.",
    "boundary_margin": f"Closest other-class over farthest same-class distance. {_CONTROL}",
    "closest_inter_euclidean_ratio": f"Distance to the closest other-class sample, against the reference. {_CONTROL}",
    "farthest_intra_euclidean_ratio": f"Distance to the farthest same-class sample, against the reference. {_CONTROL}",
    "participation_ratio": "The directions that the samples fill. Near 1 is a collapse, unless the head needs one.",
    "mean_cosine": "Near 1, all samples point one way. Healthy ReLU layers often have 0.6 to 0.9.",
    "angle_ratio": "Angles between samples over those in the reference. Random ReLU layers shrink them.",
    "euclidean_distortion": "How unevenly distances change. It rises in good and bad runs alike.",
    "mean_width_normalized": "The width in a random direction, free of the gain. Dimensions and outliers raise it.",
    "cka_to_start": "1 is unchanged since the start. It shows change, not progress.",
    "dead_units": "The share of units that give one value for every sample. A tenth is common.",
    "outlier_ratio": "The largest entry over the mean one. Hundreds make a layer hard to quantise.",
    "scale": "The gain in distance. Several orders of magnitude mean exploding or vanishing activations.",
    "rms": "The typical size of the layer's entries.",
}
