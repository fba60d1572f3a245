"""Small models that do awkward things."""

import torch
import torch.nn.functional as F
from torch import nn


def segmenter(classes=4, rate=0.3, dropout=nn.Dropout2d):
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 12, 3, 2, 1),
        nn.BatchNorm2d(12),
        nn.ReLU(),
        dropout(rate),
        nn.Conv2d(12, classes, 1),
    ]
    return nn.Sequential(*layers)


def classifier(classes=5, rate=0.3):
    torch.manual_seed(0)
    return nn.Sequential(
        *segmenter(16, 0), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(rate), nn.Linear(16, classes)
    )


def images(batch=2, height=20, width=24, seed=0):
    return torch.randn(batch, 3, height, width, generator=torch.Generator().manual_seed(seed))


class Custom(nn.Module):
    """Layers to hand, and any function of them as the forward pass."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.stem, self.conv, self.head = (
            nn.Conv2d(3, 6, 3, 1, 1),
            nn.Conv2d(6, 6, 3, 1, 1),
            nn.Conv2d(6, 4, 1),
        )
        self.norm = nn.BatchNorm2d(6)
        self.drop, self.drop_channels = nn.Dropout(0.4), nn.Dropout2d(0.4)
        with torch.no_grad():
            for values in (self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var):
                values.uniform_(0.5, 1.5)

    def forward(self, x):
        return self.function(self, x)


def residual_in_place(net, x):
    identity = net.stem(x)
    out = net.norm(net.conv(net.drop(identity)))
    out += identity
    return net.head(F.relu(out, inplace=True))


def noise_into_clean(net, x):
    skip = net.stem(x)
    view = skip[:, :4]
    skip += net.conv(net.drop(skip))
    return net.head(skip) + view


def clean_changed_after_use(net, x):
    clean = net.stem(x)
    noisy = net.drop_channels(clean) + clean
    clean.mul_(-3).relu_()
    return net.head(noisy + clean)


def filled_by_slices(net, x):
    features = net.stem(x)
    out = torch.zeros(len(x), 4, *x.shape[2:])
    out[:, :2] = net.head(net.drop(features))[:, :2]
    out[:, 2:] = net.head(features)[:, 2:]
    return out


def written_through_view(net, x):
    noisy = net.conv(net.drop(net.stem(x)))
    noisy.view(len(x), -1)[:, :100] *= 5
    return net.head(noisy)


def input_changed_in_place(net, x):
    return net.head(F.dropout(net.stem(x.sub_(1)), 0.3, net.training, inplace=True))


def reused_modules(net, x):
    features = net.stem(x)
    for _ in range(3):
        features = net.drop(net.conv(features)) + features
    return net.head(features)


def convolution_read_twice(net, x):
    raw = net.conv(net.drop(net.stem(x)))
    return net.head(net.norm(raw) + raw)


def branch_on_input(net, x):
    features = net.stem(x)
    return net.head(net.drop(features if x.mean() > 0 else net.conv(features)))


def branch_on_noise(net, x):
    noisy = net.drop_channels(net.stem(x))
    return net.head(net.conv(noisy) if noisy[0, 0].abs().sum() > 0 else -noisy)


def scale_by_item(net, x):
    noisy = net.drop(net.stem(x))
    return net.head(noisy / noisy.std().item())


def shape_from_noise(net, x):
    noisy = net.drop_channels(net.stem(x))
    return net.head(noisy) * len(noisy[0, :, 0, 0].nonzero())


def through_numpy(net, x):
    return net.head(torch.from_numpy(net.drop(net.stem(x)).numpy() * 2))


def through_list(net, x):
    noisy = net.drop(net.stem(x))
    return net.head(noisy) * noisy.std((0, 2, 3)).tolist()[0] + torch.tensor([noisy.max(), noisy.min()])[0]


def own_randomness(net, x):
    return net.head(net.drop(net.stem(x + torch.randn_like(x))))


def flattened_by_view(net, x):
    flat = net.drop(net.stem(x).view(len(x), -1))
    return net.head(net.conv(flat.view(len(x), 6, *x.shape[2:])).view(len(x), -1).view(len(x), 6, *x.shape[2:]))


def expanded_like_noise(net, x):
    noisy = net.drop(net.stem(x))
    return net.head(noisy + net.norm.bias[:, None, None].expand_as(noisy).type_as(noisy))


def reshaped_in_place(net, x):
    return net.head(net.drop(net.stem(x))).unsqueeze_(0).squeeze_(0)


def pooled_with_indices(net, x):
    pooled, indices = F.max_pool2d(net.drop(net.stem(x)), 2, return_indices=True)
    return net.head(F.max_unpool2d(net.conv(pooled), indices, 2))


def resized_twice(net, x):
    logits = net.head(net.drop_channels(F.avg_pool2d(net.stem(x), 4)))
    return F.interpolate(F.interpolate(logits, scale_factor=1.7), scale_factor=2, mode="bicubic", align_corners=True)


def auxiliary_head(net, x):
    features = net.stem(x)
    return {"out": net.head(net.drop(features)), "aux": net.head(net.drop(net.conv(features)))}


AWKWARD = [
    residual_in_place,
    noise_into_clean,
    clean_changed_after_use,
    filled_by_slices,
    written_through_view,
    input_changed_in_place,
    reused_modules,
    convolution_read_twice,
    branch_on_input,
    branch_on_noise,
    scale_by_item,
    shape_from_noise,
    through_numpy,
    through_list,
    own_randomness,
    flattened_by_view,
    expanded_like_noise,
    reshaped_in_place,
    pooled_with_indices,
    resized_twice,
    auxiliary_head,
]
