from softbio.ui.server import launch

if __name__ == "__main__":
    launch()
