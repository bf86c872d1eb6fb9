from mlic_fast.reference import *
