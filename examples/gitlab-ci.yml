# Add this job to .gitlab-ci.yml. The image must have git.
opprof:
  image: python:3.11
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  cache:
    key: opprof
    paths: [.pytest_cache/d/opprof-*]
    when: always
  script:
    - pip install -r requirements.txt # with torch and pytest-opprof among them
    - pytest --opprof --opprof-only --junitxml=reports/junit.xml
  artifacts:
    when: always
    expose_as: opprof report
    paths: [reports/opprof.html]
    reports:
      junit: reports/junit.xml
