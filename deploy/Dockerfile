# This file has not been built or run by the project.
#
#   docker build -f deploy/Dockerfile -t impasto .
#   docker run --gpus all --shm-size 8g -p 8000:8000 -v impasto-cache:/home/impasto/.cache impasto Qwen/Qwen-Image
FROM python:3.12-slim

# PyTorch's wheel brings CUDA. Its compiler needs a C and a C++ one.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir "/source[quantization]" && rm -r /source

RUN useradd --create-home impasto && install -d -o impasto /home/impasto/.cache
USER impasto
EXPOSE 8000
HEALTHCHECK --start-period=30m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health/live')"]
ENTRYPOINT ["impasto", "serve", "--host", "0.0.0.0"]
