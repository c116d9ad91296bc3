"""The first measurement's rows, which `cka_to_start` compares later ones with."""
