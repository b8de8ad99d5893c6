"""The sparse autoencoder with 131072 latents."""

import functools

import sae

build = functools.partial(sae.build, sizes=(2048, 131072, 64, 8192))
