apiVersion: v2
name: hosts
description: Stand-ins that put values where the Atlantis and Coder charts do, as pods
version: 0.1.0
