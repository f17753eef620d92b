"""Copies photos into a folder for each class, from a few examples. The first use downloads pretrained weights.

python examples/own_photos.py LABELLED UNSORTED NEW_FOLDER [RUN]
"""

import shutil
import sys
from pathlib import Path

from lapid_jax.predict import learn

labelled, unsorted, output, *run = sys.argv[1:]
predictor = learn(labelled, *run)
predictions = list(predictor.classify(unsorted, on_error=print))
Path(output).mkdir()  # It fails if the folder exists, so nothing is overwritten.
for path, label, probability in predictions:
    # Cameras reuse file names, so each photo keeps its subfolders.
    copy = Path(output, label if probability > 0.5 else "doubtful", path.relative_to(unsorted))
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(path, copy)
