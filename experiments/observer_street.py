"""``street`` with its observer and in one pass: its errors at home and abroad, and real unknown objects.

A saved folder after ``DATA`` takes the place of ``street``.
"""

import sys

import dubito
from dubito.data.loader import SplitLoader
from experiments.common import Table, compare_forms, split_of

CAMVID_TO_IDD = (6, 5, 4, 0, 1, 5, 4, 4, 3, 2, 2)


def anomalies(predictor: dubito.Predictor, *names: str) -> None:
    for name in names:
        loader = SplitLoader(split_of(f"anomalies/{name}", None), predictor.prepare)
        table = Table(name, ["ap", "fpr95", "auroc", "unfamiliar"])
        one_pass = dubito.evaluate(predictor.with_observer(False), loader, anomalies=True)
        table.add("Softmax", one_pass["plain"])
        table.add("One pass", one_pass)
        table.add("Observer", dubito.evaluate(predictor, loader, anomalies=True))


if __name__ == "__main__":
    street = dubito.load([*sys.argv, "street"][2], observer=True)
    compare_forms("CamVid test", street, SplitLoader(split_of("camvid", "test"), street.prepare))
    compare_forms(
        "IDD Lite val", street, SplitLoader(split_of("idd_lite", "val"), street.prepare), merged=CAMVID_TO_IDD
    )
    anomalies(street, "road_anomaly", "smiyc_anomaly", "smiyc_obstacle")
