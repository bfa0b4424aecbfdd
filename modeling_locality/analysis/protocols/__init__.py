"""The protocols that score frozen features: k-NN, linear, Hummingbird and LOST."""
