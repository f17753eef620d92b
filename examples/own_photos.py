"""Sorts photos from a few examples of each class. The first use downloads the pretrained weights.

python examples/own_photos.py LABELLED UNSORTED [RUN]
"""

import collections
import sys

from lapid_jax.predict import learn

labelled, unsorted, *run = sys.argv[1:]
predictor = learn(labelled, *run)
by_class = collections.defaultdict(list)
for prediction in predictor.classify(unsorted, on_error=print):
    by_class[prediction.label].append(prediction)
for label, predictions in sorted(by_class.items()):
    doubtful = min(predictions, key=lambda prediction: prediction.probability)
    print(f"{label}: {len(predictions)} photo(s); least certain {doubtful.path} ({doubtful.probability:.0%})")
