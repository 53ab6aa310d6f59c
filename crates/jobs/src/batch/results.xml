<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
  <testsuite name="narrowcast" tests="{{ jobs | length }}"
    {%- for attribute, status in [("failures", "failed"), ("errors", "error"), ("skipped", "pending")] %} {{ attribute }}="{{ jobs | selectattr("status", "eq", status) | list | length }}"
    {%- endfor %} time="{{ seconds | round(3) }}">
    {%- for job in jobs %}
    <testcase classname="{{ job.source }}" name="{{ job.name }}" time="{{ job.seconds | round(3) }}">
      {%- if job.status == "failed" %}
      <failure message="{{ job.message }}">{{ job.verification.failures | join("\n") }}</failure>
      {%- elif job.status == "error" %}
      <error message="{{ job.message }}"/>
      {%- elif job.status == "pending" %}
      <skipped message="not run"/>
      {%- endif %}
      {%- if job.verification %}
      <system-out>mean KL {{ job.verification.mean_kl }}, top-1 agreement {{ job.verification.top1 }}</system-out>
      {%- endif %}
    </testcase>
    {%- endfor %}
  </testsuite>
</testsuites>
