# The image needs the CUDA toolkit and g++, since candidates are compiled in it. It needs no added privileges.
#   docker build -t kernelloop -f examples/deploy/Dockerfile .
#   docker run --gpus all --init --stop-timeout 100 -v kernelloop:/data -p 127.0.0.1:8000:8000 -e KERNELLOOP_TOKEN kernelloop
FROM nvidia/cuda:13.0.0-devel-ubuntu24.04
RUN apt-get update && apt-get install -y --no-install-recommends g++ libseccomp2 python3-dev python3-venv
COPY . /src
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install '/src[postgres]' && install -d -o ubuntu /data
USER ubuntu
ENV PATH=/opt/venv/bin:$PATH KERNELLOOP_HOME=/data/home KERNELLOOP_CACHE=/data/cache
CMD ["kernelloop", "serve", "--host", "0.0.0.0"]
