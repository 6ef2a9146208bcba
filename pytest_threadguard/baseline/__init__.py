"""Which entry of the baseline covers this leak?"""
