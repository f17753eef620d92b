"""Every key and its default. The other configs hold only what they change."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "seed": 0,
            # Or "regression", "reinforcement", or "supervised": ordinary training on all training classes.
            "problem": "classification",
            "protocol": "standard",  # Or "released": sample and score as LA-PID's released code does.
            "precision": "float32",  # Of matrix products. Or "tensorfloat32" or "bfloat16".
            "code": "",  # Set on loading: a digest of the functions and classes that a config file defines.
            "extra": {},  # Keys of your own.
            "data": {
                "name": "glyphs",
                "path": "",
                "image_size": 28,
                "channels": 3,
                "mean": (0.485, 0.456, 0.406),  # Of pixels in [0, 1]: one value, or one a channel.
                "std": (0.229, 0.224, 0.225),
                "split_seed": 0,  # Divides the classes of "glyphs" and "folder".
                "rotations": False,  # Quarter turns of training classes count as new classes.
                "augment": False,  # Mirror and shift training images.
                "warp": 0.0,  # The strength, up to 1, of random zooms, turns, shears and shifts in training.
                "placement": "auto",  # Or "device", or "stream" from the memory map.
            },
            "episode": {"ways": 5, "shots": 1, "queries": 15},
            "model": {
                "name": "conv4",
                "filters": 0,  # Of the first block. 0 is the backbone's usual number.
                "activation": "leaky_relu",  # Of Conv-4. Or "gelu".
                "hidden": (40, 40),  # Widths of the perceptron, in regression and reinforcement learning.
                "head": "cosine",  # Or "prototype", "zero" or "learned".
                "norm": "support",  # Or "batch" or "frozen".
                "adapt": ("*",),  # Patterns for the parameters that the inner loop changes.
                "init_from": "",  # A run folder, an exported file, or pretrained weights.
                "convolution": "auto",  # Or "matmul" or "lax".
            },
            "rule": {
                "name": "lapid",
                "steps": 5,
                "first_order": False,
                "remat": "auto",  # Or "always" or "never".
                "noise": 0.0,  # Standard deviation of Gaussian noise on the inner gradients.
                # Each rule takes those of the rest that its function names.
                "learning_rate": 0.01,
                "decay": 0.9,
                "kp": 1.0,
                "ki": 1.0,
                "kd": 1.0,
                "accumulate": True,
                "rank": 5,
                "modulated": ("*",),
                "then_pid": False,
                "context_limit": 0.0,
                "terms": "pid",
                "generated": "pid",
                "inputs": (
                    "weight_mean",
                    "weight_log_variance",
                    "gradient_mean",
                    "gradient_log_size",
                    "gradient_cosine",
                ),
            },
            "train": {
                "steps": 2000,
                "meta_batch": 4,
                "ways": 0,  # Of training episodes, if not episode.ways.
                "batch_size": 32,  # Images in each of the `meta_batch` parts of a "supervised" step.
                "learning_rate": 0.003,
                "final_learning_rate": 0.0,
                "muon": 0.0,  # If positive, convolution kernels take Muon's steps, at this multiple of the rate.
                "weight_decay": 0.0,
                "clip_norm": 10.0,  # 0 turns clipping off.
                "max_kl": 0.01,  # TRPO's limit, which takes the place of those five in reinforcement learning.
                "multi_step_loss": 0.0,  # The share of training over which every step's query loss fades out.
                "learn_init": True,  # False learns only the rule.
                "task_slice": 0,  # Tasks that a device works on at once. 0 chooses by back end.
                "log_every": 50,
                "log_spectra": False,  # At each validation, of a classifier's inner gradients and updates.
                "validate_every": 500,
                "checkpoint_every": 500,
                "checkpoint_seconds": 300.0,
            },
            "eval": {
                "episodes": 600,
                "val_episodes": 200,
                "seed": 0,  # Apart from `seed`, so that all runs meet the same episodes.
                "split": "test",  # Use "val" while tuning.
                "views": 1,  # Shifted copies of each image, mirrored too with data.augment. Also in prediction.
                "models": 0,  # How many of the best checkpoints vote. 0 is 1, or 5 under the released protocol.
                "extra_steps": 0,  # Updates past rule.steps, at half the rate, in reinforcement learning.
                "rates": (),  # Inner rates to choose among on validation classes, for a fixed rule.
            },
        }
    )
