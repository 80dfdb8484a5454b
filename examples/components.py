"""
Sparse components of the US economy
===================================

Which quarterly series move together, and how sure is each loading?
"""

import matplotlib.pyplot as plt

import torchsparse_ts as ts

changes = ts.datasets.load_macro().diff().dropna()
model = ts.SparsePCA(2, standardize=True).fit(changes)
print(model.summary(), model.conf_int().round(2), sep="\n\n")

figure = plt.figure(figsize=(9, 3.6), layout="constrained")
for component, ax in enumerate(figure.subplots(1, 2)):
    ts.plot.loadings(model, component, ax).set_title(f"Component {component + 1}")
plt.show()
