# US dollars for one chip and one hour, by generation, region and kind of capacity. These are list prices
# from public copies of Google's price page and billing catalogue. Spot prices are not on that page.
tpu7x:
  us-central1: {on-demand: 12.00, flex-start: 6.00, date: 2026-10}
  europe-west2: {on-demand: 13.20, flex-start: 6.00, date: 2026-10}
v6e:
  us-east5: {on-demand: 2.70, spot: 1.40, flex-start: 1.35, date: 2026-10, spot-date: 2026-08}
  us-east1: {on-demand: 2.70, flex-start: 1.35, date: 2026-10}
  europe-west4: {on-demand: 2.97, spot: 1.78, flex-start: 1.35, date: 2026-10, spot-date: 2026-08}
  asia-northeast1: {on-demand: 3.24, flex-start: 1.35, date: 2026-10}
v5litepod:
  us-west4: {on-demand: 1.20, spot: 0.58, flex-start: 0.60, date: 2026-10, spot-date: 2026-08}
  us-central1: {on-demand: 1.20, flex-start: 0.60, date: 2026-10}
  us-east5: {on-demand: 1.20, flex-start: 0.60, date: 2026-10}
  us-west1: {on-demand: 1.20, flex-start: 0.60, date: 2026-10}
  us-south1: {on-demand: 1.416, flex-start: 0.60, date: 2026-10}
  europe-west4: {on-demand: 1.56, flex-start: 0.60, date: 2026-10}
v5p:
  us-east5: {on-demand: 4.20, spot: 2.42, flex-start: 2.10, date: 2026-10, spot-date: 2024-12}
  us-east1: {on-demand: 4.20, flex-start: 2.10, date: 2026-10}
v4:
  us-central2: {on-demand: 3.22, date: 2026-10}
