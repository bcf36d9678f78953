# Lets `images` in an overlay also rename the image that the workers start sessions from, which is in a variable.
images:
  - kind: Deployment
    path: spec/template/spec/containers[]/env[]/value
