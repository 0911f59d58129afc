# An image of static programs and nothing else. The first is also /entrypoint.
FROM scratch
COPY . /
ENTRYPOINT ["/entrypoint"]
