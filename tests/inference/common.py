import fastclf as fc

QUICK = {"resamples": 60}
MIXED = ("roc_auc", "average_precision", "f1@0.5", "lift@top=0.2")
Z = 1.959963984540054


def one(frame):
    return frame.row(0, named=True)


def ends(frame):
    return frame.select("lower", "upper").row(0)


def evaluate(data, score="a", **options):
    return fc.evaluate(data, label="y", score=score, **options)
