#!/bin/bash
echo "Helo, world!"
