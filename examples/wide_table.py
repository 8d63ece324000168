"""The five genes, out of 20,000, that best predict a trait in 300 samples, with a proof.

The expression levels are simulated, and neighbouring genes are correlated.
"""

import numpy as np
import pandas as pd

import pyomo_subset as ps

rng = np.random.default_rng(0)
signals = rng.standard_normal((300, 20_001), dtype=np.float32)
genes = pd.DataFrame(signals[:, 1:] + 0.5 * signals[:, :-1]).add_prefix("gene_")
causal_genes = ["gene_12", "gene_4077", "gene_9310", "gene_15002", "gene_19998"]
trait = genes[causal_genes] @ [1.0, -1.0, 1.2, 0.9, -1.1] + rng.standard_normal(len(genes))

fit = ps.best_subset(genes, trait, size=5, ridge=0.2)
print(fit.summary())

print("\nRidge shrinks the slopes. Least squares on the selected genes:\n")
print(ps.best_subset(genes[fit.selected], trait, size=5).coef.round(2).to_string())

assert fit.status == "optimal" and fit.selected == causal_genes
