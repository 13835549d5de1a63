# A job for a Linux runner that has providerfs, fuse3 and Terraform.
name: plan
on: pull_request
jobs:
  plan:
    runs-on: [self-hosted, linux]
    steps:
      - uses: actions/checkout@v4
      # The runner ends the processes that carry its tracking id, and the mount must outlive the job.
      - run: RUNNER_TRACKING_ID= providerfs mount --max-size 10Gi
      - run: |
          providerfs run --prefetch -- sh -c '
            ls -d stacks/*/ | xargs -P 8 -I {} sh -c "cd {} && terraform init && terraform plan"'
