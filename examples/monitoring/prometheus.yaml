# Prometheus's settings for one service. Its key: tpuctl keys add NAME prometheus
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: tpuctl
    scheme: https
    scrape_interval: 30s
    scrape_timeout: 25s
    authorization: {credentials_file: key.txt}
    tls_config: {ca_file: certificate.pem} # that `tpuctl expose` names. Leave it out with your own
    static_configs:
      - targets: ["203.0.113.10:8443"]
