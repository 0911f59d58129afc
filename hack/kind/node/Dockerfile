# A kind node image with our server put in.
ARG BASE
FROM ${BASE}
COPY root/ /
RUN systemctl enable kubeshard-images.service
