# Kueue's own config, which is in its ConfigMap kueue-manager-config. Merge these keys into it.
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
# A gang whose pods have not all started, or that has lost one, is stopped and requeued.
waitForPodsReady:
  timeout: 2m
  recoveryTimeout: 30s
  requeuingStrategy:
    backoffBaseSeconds: 30
# Tenants that borrow at the same time do so by weight.
fairSharing:
  preemptionStrategies: [LessThanOrEqualToFinalShare, LessThanInitialShare]
# The jobs of a worker cluster that has been unreachable for this long go elsewhere.
multiKueue:
  workerLostTimeout: 5m
