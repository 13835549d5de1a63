# A job for an unprivileged container, with the store kept between jobs. Its image is Terraform's, plus one line:
#
#   COPY --from=providerfs:0.2.0 /bin/providerfs /usr/local/bin/
plan:
  image: {name: terraform-with-providerfs, entrypoint: [""]}
  variables:
    # Only a path in the project can be cached.
    PROVIDERFS_STORE: $CI_PROJECT_DIR/.providerfs
  cache:
    key: providerfs
    paths: [.providerfs]
  script:
    - |
      providerfs run --no-mount --max-size 4Gi -- sh -c '
        ls -d stacks/*/ | xargs -P 8 -I {} sh -c "cd {} && terraform init && terraform plan"'
  after_script:
    # The next job makes them again from the blobs, and the cache is half the size without them.
    - rm -rf .providerfs/copies
