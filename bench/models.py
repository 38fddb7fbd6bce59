"""The shapes of some models' parameters."""

# GPT-2 small, and the convolutions and norms of a ResNet's last two stages.
GPT2 = [(50257, 768), (1024, 768)] + 12 * [
    (768, 2304),
    (2304,),
    (768, 768),
    (768, 3072),
    (3072,),
    (3072, 768),
    *[(768,)] * 6,
]
RESNET = [
    shape
    for n, repeats in ((256, 6), (512, 3))
    for shape in repeats
    * [(n, 4 * n, 1, 1), (n, n, 3, 3), (4 * n, n, 1, 1), *[(n,)] * 4, *[(4 * n,)] * 2]
]
MODELS = {"GPT-2": GPT2, "ResNet": RESNET, "small network": [(64, 128), (128,), (128, 10), (10,)]}
